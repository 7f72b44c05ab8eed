// What was thrown, as a cell's error.
'use strict';

const { inspect, types } = require('node:util');
const { Cell } = require('./cell.js');
const { syntaxErrorLine } = require('./syntax.js');

const PLACE = /(<cell-\d+>):(\d+)(?::\d+)?/g;
// Node quotes the line of a syntax error, as it was rewritten.
const QUOTED_CODE = /^<cell-\d+>:\d+\n.*\n.*\n\n/;
const FRAME = /^\s+(at |\.\.\. \d+ lines matching)/;
const INSIDES = /[( ]node:(internal|vm|events|diagnostics)|\[cell\]:1:|lines matching/;

// `origin` is the outermost cell in its stack. It is not enumerable, so it stays out of the event.
function describe(thrown, cell) {
  try {
    const isError = types.isNativeError(thrown) || thrown instanceof Error;
    const name = isError ? nameOf(thrown) : 'Error';
    const message = isError ? String(thrown.message) : typeof thrown === 'string' ? thrown : inspect(thrown);
    const syntaxLine = syntaxErrorLine(thrown);
    const places = isError && syntaxLine === undefined ? placesIn(String(thrown.stack)) : [];
    const line = syntaxLine ?? places.find((place) => place.cell === cell)?.line ?? cell?.line ?? 0;
    let traceback = isError && syntaxLine === undefined ? tidy(inspect(thrown)) : `${name}: ${message}`;
    if (cell && line && !places.length) traceback += `\n    at ${cell.file}:${line}`;
    return Object.defineProperty({ name, message, line, traceback }, 'origin', { value: places.at(-1)?.cell });
  } catch {
    const message = 'the code threw a value that cannot be read';
    return { name: 'Error', message, traceback: message };
  }
}

// A subclass that sets no `name` goes by its own.
function nameOf(error) {
  return String(error.name === 'Error' ? error.constructor?.name || error.name : error.name);
}

function placesIn(stack) {
  const known = [...stack.matchAll(PLACE)].filter(([, file]) => Cell.all.has(file));
  return known.map(([, file, line]) => ({ cell: Cell.all.get(file), line: Cell.all.get(file).sourceLine(+line) }));
}

// Drops the frames of the driver and of Node's insides. The last frame may hold the brace before an error's fields.
function tidy(text) {
  const isHidden = (line) => FRAME.test(line) && (line.includes(__dirname) || INSIDES.test(line));
  const lines = [];
  for (const line of text.replace(QUOTED_CODE, '').split('\n')) {
    if (!isHidden(line)) lines.push(line);
    else if (line.endsWith(' {')) lines.push(`${lines.pop()} {`);
  }
  const place = (whole, file, line) => (Cell.all.has(file) ? `${file}:${Cell.all.get(file).sourceLine(+line)}` : whole);
  return lines.join('\n').replace(PLACE, place);
}

module.exports = { describe };
