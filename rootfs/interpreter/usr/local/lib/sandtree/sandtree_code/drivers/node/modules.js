// `require` and `import`, as for a file in the working folder, and then from the global folders.
'use strict';

const fs = require('node:fs');
const Module = require('node:module');
const path = require('node:path');
const { pathToFileURL } = require('node:url');
const typescript = require('./typescript.js');

// npm's, then Debian's.
const GLOBAL = ['/usr/local/lib/node_modules', '/usr/share/nodejs', '/usr/lib/x86_64-linux-gnu/nodejs'];
const NOT_FOUND = ['ERR_MODULE_NOT_FOUND', 'ERR_UNSUPPORTED_DIR_IMPORT'];

const dirname = process.cwd();
const filename = path.join(dirname, '[cell]');
const meta = { url: pathToFileURL(filename).href, filename, dirname };

const cell = new Module('.');
Object.assign(cell, { filename, path: dirname, paths: [...Module._nodeModulePaths(dirname), ...GLOBAL] });
const [cellRequire, cellImport] = cell._compile('return [require, (name, options) => import(name, options)]', filename);

function install() {
  cellRequire.main = cell;
  process.argv[1] = filename;
  Object.assign(globalThis, { require: cellRequire, module: cell, exports: cell.exports });
  Object.assign(globalThis, { __filename: filename, __dirname: dirname });
  cellRequire.extensions['.ts'] = (module, file) => {
    module._compile(typescript.toCommonJs(fs.readFileSync(file, 'utf8'), file), file);
  };
}

// What `import` can't find or load may be in the reach of `require`.
async function load(specifier, options) {
  const file = resolved(String(specifier));
  if (file?.endsWith('.json')) return { default: cellRequire(file) };
  if (file?.endsWith('.ts')) return cellRequire(file);
  try {
    return await cellImport(specifier, options);
  } catch (error) {
    if (!file || !NOT_FOUND.includes(error?.code)) throw error;
    return cellImport(pathToFileURL(file).href, options);
  }
}

function resolved(specifier) {
  try {
    return cellRequire.resolve(specifier);
  } catch {
    return undefined;
  }
}

module.exports = { install, load, meta };
