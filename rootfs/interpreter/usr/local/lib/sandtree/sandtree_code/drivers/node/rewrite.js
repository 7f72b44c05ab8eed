// Turns a cell into the body of an async function, and keeps each line where it was.
// Top-level declarations become assignments to names outside that function. So they last, and a later cell can
// declare them again as anything.
'use strict';

const acorn = require('/usr/share/nodejs/acorn');
const walk = require('/usr/share/nodejs/acorn-walk');
const { syntaxError } = require('./syntax.js');

// Neither is valid anywhere but after a module's name.
const ATTRIBUTES = /with\s*\{|assert[ \t]*\{/y;

// The distributions' acorn is older than import attributes, and Ubuntu has no plug-in for them.
class Parser extends acorn.Parser {
  // V8 checks regular expressions, of which it knows newer kinds.
  validateRegExpFlags() {}
  validateRegExpPattern() {}

  // Passes over `with { type: 'json' }`. A file's extension says how it is loaded.
  semicolon() {
    ATTRIBUTES.lastIndex = this.start;
    if (ATTRIBUTES.test(this.input)) {
      this.next();
      this.parseObj(false);
    }
    super.semicolon();
  }

  // `import(name, options)`. Both arguments go where the walker looks.
  parseDynamicImport(node) {
    this.next();
    const source = this.startNode();
    if (this.type === acorn.tokTypes.parenR) this.unexpected();
    source.expressions = this.parseExprList(acorn.tokTypes.parenR, true);
    node.source = this.finishNode(source, 'SequenceExpression');
    return this.finishNode(node, 'ImportExpression');
  }
}

const OPTIONS = {
  ecmaVersion: 'latest',
  locations: true,
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
};

const UNNAMED = { ImportDefaultSpecifier: 'default', ImportNamespaceSpecifier: '*' };

// A function's text may be sent to a worker or a browser, which has no `$cell`.
const GUARD = 'globalThis.Object(typeof $cell == "object" ? $cell.guard() : (value) => value)';

// `names` must be declared outside `body`, and `$copy` must have a setter for each of `copied`.
function rewrite(code, sourceLine) {
  const program = parse(code, sourceLine);
  const cell = new Rewriter(code, program);
  if (code.startsWith('#!')) cell.replace(0, 2, '//');
  for (const node of program.body) {
    // It also keeps a statement that now starts with a bracket from joining the one before.
    cell.open(node.start, `;$cell.line = ${sourceLine(node.loc.start.line)};`);
    cell.statement(node, node === program.body.findLast(({ type }) => type !== 'EmptyStatement'));
  }
  cell.nested(program);
  const strict = program.body.some(({ directive }) => directive === 'use strict') ? '"use strict";' : '';
  return { body: strict + cell.hoisted + cell.text(), names: cell.names, copied: cell.copied };
}

function parse(code, sourceLine) {
  try {
    return Parser.parse(code, OPTIONS);
  } catch (error) {
    if (!error.loc) throw error;
    throw syntaxError(error.message.replace(/ \(\d+:\d+\)$/, ''), sourceLine(error.loc.line));
  }
}

function isObjectLiteral(code) {
  try {
    return /^\s*\{[^]*\}\s*$/.test(code) && Boolean(Parser.parse(`(${code}\n)`, OPTIONS));
  } catch {
    return false;
  }
}

function boundNames(pattern) {
  if (!pattern) return [];
  if (pattern.type === 'Identifier') return [pattern.name];
  if (pattern.type === 'MemberExpression') return [];
  const parts = pattern.properties ?? pattern.elements ?? [pattern.value ?? pattern.left ?? pattern.argument];
  return parts.flatMap(boundNames);
}

class Rewriter {
  names = new Set();
  copied = new Set();
  hoisted = '';
  #edits = [];
  #assigned = new Set();

  constructor(code, program) {
    this.code = code;
    const note = (target) => boundNames(target).forEach((name) => this.#assigned.add(name));
    walk.simple(program, {
      AssignmentExpression: ({ left }) => note(left),
      UpdateExpression: ({ argument }) => note(argument),
    });
  }

  // At one place, what closes comes first, from the innermost out; then what opens, from the outermost in.
  // So outer nodes must be edited before inner ones.
  open(at, text) {
    this.replace(at, at, text);
  }

  close(at, text) {
    this.#edits.push({ start: at, end: at, text, rank: -this.#edits.length - 1 });
  }

  replace(start, end, text) {
    const breaks = this.code.slice(start, end).replace(/[^\r\n\u2028\u2029]/g, '');
    this.#edits.push({ start, end, text: text + breaks, rank: this.#edits.length });
  }

  text() {
    let [text, at] = ['', 0];
    for (const edit of this.#edits.sort((a, b) => a.start - b.start || a.end - b.end || a.rank - b.rank)) {
      text += this.code.slice(at, edit.start) + edit.text;
      at = edit.end;
    }
    return text + this.code.slice(at);
  }

  // Where it ends, before its semicolon.
  bareEnd(node) {
    return this.code[node.end - 1] === ';' ? node.end - 1 : node.end;
  }

  statement(node, isLast) {
    switch (node.type) {
      case 'ExpressionStatement':
        if (!isLast) return;
        this.open(node.start, 'return [(');
        return this.close(this.bareEnd(node), `), ${node.expression.type === 'AssignmentExpression'}]`);
      case 'VariableDeclaration':
        return node.kind === 'var' ? undefined : this.lexical(node);
      case 'FunctionDeclaration':
        // Under another name it is still hoisted, and doesn't hide the lasting one.
        this.names.add(node.id.name);
        this.hoisted += `${node.id.name} = $cell.named(${node.id.name}$cell, "${node.id.name}");`;
        return this.close(node.id.end, '$cell');
      case 'ClassDeclaration':
        this.names.add(node.id.name);
        this.open(node.start, `${node.id.name} = `);
        return this.close(node.end, ';');
      case 'ImportDeclaration':
        return this.import(node);
      case 'ExportNamedDeclaration':
      case 'ExportDefaultDeclaration':
      case 'ExportAllDeclaration':
        return this.export(node);
    }
  }

  lexical(node) {
    const names = node.declarations.flatMap(({ id }) => boundNames(id));
    if (node.kind === 'const' && names.some((name) => this.#assigned.has(name))) {
      // It stays a constant, since something may try to change it, and later cells get a copy.
      for (const name of names) [this.names, this.copied].forEach((set) => set.add(name));
      return this.close(node.end, `;${names.map((name) => `$copy.${name}(${name});`).join('')}`);
    }
    this.assignments(node);
    for (const { init, end } of node.declarations) if (!init) this.close(end, ' = void 0');
  }

  assignments(node, { inLoopHead = false } = {}) {
    for (const name of node.declarations.flatMap(({ id }) => boundNames(id))) this.names.add(name);
    // The `0,` keeps a pattern's brace from opening a block.
    this.replace(node.start, node.start + node.kind.length, inLoopHead ? '' : '0,');
  }

  import(node) {
    const wanted = node.specifiers.map(({ type, imported }) => UNNAMED[type] ?? imported.name ?? imported.value);
    const names = node.specifiers.map(({ local }) => local.name);
    for (const name of names) this.names.add(name);
    const call = `$cell.importNames(${JSON.stringify(node.source.value)}, ${JSON.stringify(wanted)})`;
    this.replace(node.start, node.end, `[${names}] = $cell.checked(await ${call});`);
  }

  // Nothing imports a cell, so only what it declares counts.
  export(node) {
    const { declaration } = node;
    if (!declaration) return this.replace(node.start, node.end, '');
    if (declaration.type.endsWith('Declaration') && declaration.id !== null) {
      this.replace(node.start, declaration.start, '');
      return this.statement(declaration, false);
    }
    const [, defaultKeyword] = acorn.tokenizer(this.code.slice(node.start), OPTIONS);
    this.replace(node.start, node.start + defaultKeyword.end, '0,');
    this.close(node.end, ';');
  }

  // What may be at any depth.
  nested(program) {
    const found = [];
    walk.fullAncestor(program, (node, _, ancestors) => {
      if (!/^(Await|Import)Expression|^(MetaProperty|VariableDeclaration|ForOfStatement)/.test(node.type)) return;
      const isTop = !ancestors.some(({ type }) => /Function|StaticBlock/.test(type));
      found.push({ node, isTop, parent: ancestors.at(-2) });
    });
    for (const { node, isTop, parent } of found.reverse()) {
      if (node.type === 'AwaitExpression') {
        this.open(node.start, `${GUARD}(`);
        this.close(node.end, ')');
      } else if (node.type === 'ImportExpression') {
        this.open(node.start, '$cell.');
      } else if (node.type === 'MetaProperty' && node.meta.name === 'import') {
        this.replace(node.start, node.end, '$cell.meta');
      } else if (node.type === 'ForOfStatement' && node.await && isTop) {
        this.open(node.body.start, '{$cell.checked();');
        this.close(node.body.end, '}');
      } else if (node.kind === 'var' && isTop) {
        this.assignments(node, { inLoopHead: parent.left === node });
      }
    }
  }
}

module.exports = { isObjectLiteral, rewrite };
