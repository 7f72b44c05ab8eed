// Strips types, and doesn't check them.
'use strict';

const { SourceMap } = require('node:module');
const { syntaxError, syntaxErrorLine } = require('./syntax.js');

// It is large, and JavaScript seldom needs it.
const compiler = () => require('/usr/share/nodejs/typescript');

// An ES module would lose `import name = require(…)`.
function plainRequire(statement) {
  const { factory, isExternalModuleReference, isImportEqualsDeclaration, setTextRange } = compiler();
  if (!isImportEqualsDeclaration(statement) || statement.isTypeOnly) return statement;
  const { name, moduleReference } = statement;
  if (!isExternalModuleReference(moduleReference)) return statement;
  const call = factory.createCallExpression(factory.createIdentifier('require'), [], [moduleReference.expression]);
  const declaration = factory.createVariableDeclaration(name, undefined, undefined, call);
  return setTextRange(factory.createVariableStatement(undefined, [declaration]), statement);
}

function compile(code, fileName, options) {
  const ts = compiler();
  const compilerOptions = { target: 'es2022', newLine: 'lf', ...options };
  const transform = (file) => ts.factory.updateSourceFile(file, file.statements.map(plainRequire));
  const transformers = { before: [() => transform] };
  const output = ts.transpileModule(code, { fileName, compilerOptions, transformers, reportDiagnostics: true });
  const [first] = output.diagnostics.filter(({ file }) => file);
  if (!first) return output;
  const message = ts.flattenDiagnosticMessageText(first.messageText, '\n');
  throw syntaxError(message, first.file.getLineAndCharacterOfPosition(first.start).line + 1);
}

function transpile(code) {
  // An import that this cell doesn't use must stay, for a later one.
  const options = { module: 'esnext', moduleDetection: 'force', preserveValueImports: true, sourceMap: true };
  const { outputText, sourceMapText } = compile(code, 'cell.ts', options);
  const map = new SourceMap(JSON.parse(sourceMapText));
  const lines = outputText.split('\n');
  return {
    code: outputText.replace(/(^export \{\};\n)?\/\/# sourceMappingURL=.*$(?![^])/m, ''),
    // Columns have moved since, so a line counts as where its first mapped token was.
    sourceLine(line) {
      const text = lines[line - 1] ?? '';
      return (map.findEntry(line - 1, Math.max(text.search(/\S/), 0)).originalLine ?? -1) + 1;
    },
  };
}

function toCommonJs(code, file) {
  try {
    return compile(code, file, { module: 'commonjs', esModuleInterop: true }).outputText;
  } catch (error) {
    throw new SyntaxError(`${file}:${syntaxErrorLine(error)}: ${error.message}`);
  }
}

module.exports = { transpile, toCommonJs };
