// One cell, and the names that cells share.
'use strict';

const vm = require('node:vm');
const modules = require('./modules.js');
const { isObjectLiteral, rewrite } = require('./rewrite.js');
const typescript = require('./typescript.js');

class Interrupted extends Error {}

// Names that cells have declared live in the global scope, though not on `globalThis`.
const declared = new Set();
// One such as `URL` would there mislead every module, so it goes from each cell to the next as an argument.
let readShadows = () => ({});

// The rewritten code knows its cell as `$cell`.
class Cell {
  // By `file`.
  static all = new Map();

  running = true;
  interrupted = false;
  // Of the top-level statement that it has reached.
  line = 0;
  exitCode;
  drained = () => {};
  // From a line of the JavaScript to a line of the cell.
  sourceLine = (line) => line;

  constructor(number, language, code) {
    Object.assign(this, { file: `<cell-${number}>`, language, code });
    Cell.all.set(this.file, this);
  }

  translate() {
    let code = isObjectLiteral(this.code) ? `(${this.code}\n)` : this.code;
    if (this.language === 'typescript') ({ code, sourceLine: this.sourceLine } = typescript.transpile(code));
    return rewrite(code, this.sourceLine);
  }

  // Gives a promise of its last expression's value and whether that is an assignment, or of nothing.
  start() {
    const { body, names, copied } = this.translate();
    const shadows = { __proto__: null, ...readShadows() };
    const fresh = [...names].filter((name) => !declared.has(name) && !(name in shadows));
    for (const name of fresh.filter((name) => name in globalThis)) shadows[name] = globalThis[name];
    const globals = fresh.filter((name) => !(name in shadows));

    const list = Object.keys(shadows).join();
    const setters = [...copied].map((name) => `${name}: ($value) => ${name} = $value`);
    const source = `($cell, {${list}}) => [() => ({${list}}), (($copy = {${setters}}) => async () => {${body}\n})()]`;
    const script = new vm.Script(source, { filename: this.file });
    if (globals.length) vm.runInThisContext(`let ${globals};`);
    for (const name of globals) declared.add(name);
    const [read, run] = script.runInThisContext()(this, shadows);
    readShadows = read;
    return run();
  }

  // Called before each `await`, and what it gives after it. So an interrupted cell doesn't go on behind later ones.
  guard() {
    return this.running ? this.checked : (value) => value;
  }

  checked = (value) => {
    if (this.interrupted) throw new Interrupted('the cell was interrupted');
    return value;
  };

  // Gives a hoisted function its own name back.
  named(hoisted, name) {
    const text = () => Function.prototype.toString.call(hoisted).replace(`${name}$cell`, () => name);
    const toString = { value: text, writable: true, configurable: true };
    return Object.defineProperties(hoisted, { name: { value: name }, toString });
  }

  import(specifier, options) {
    return modules.load(specifier, options);
  }

  async importNames(specifier, names) {
    const found = await modules.load(specifier);
    const { default: whole } = found;
    // Node can't tell all of a CommonJS module's names.
    const values = names.map((name) => (name === '*' ? found : name in found ? found[name] : whole?.[name]));
    const lacking = names.find((name, index) => values[index] === undefined && !(name in found));
    // In TypeScript it may be a type.
    if (lacking !== undefined && this.language !== 'typescript') {
      throw new SyntaxError(`The requested module '${specifier}' does not provide an export named '${lacking}'`);
    }
    return values;
  }

  get meta() {
    return modules.meta;
  }
}

module.exports = { Cell, Interrupted };
