// An error in a cell's text. No frame points to it, so it carries its line.
'use strict';

const lines = new WeakMap();

function syntaxError(message, line) {
  const error = new SyntaxError(message);
  lines.set(error, line);
  return error;
}

module.exports = { syntaxError, syntaxErrorLine: (error) => lines.get(error) };
