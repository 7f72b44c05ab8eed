// The driver for JavaScript and TypeScript. Cells run on the main thread, and watcher.js on another.
'use strict';

const fs = require('node:fs');
const { emit } = require('./channel.js');

// By their full paths, so that no package that the user installs takes their place.
const needed = process.argv[2] === 'typescript' ? ['acorn', 'acorn-walk', 'typescript'] : ['acorn', 'acorn-walk'];
if (needed.every((name) => fs.existsSync(`/usr/share/nodejs/${name}`))) {
  require('./context.js').serve(process.argv.splice(2)[0]);
} else {
  emit('missing', {});
}
