// Values, as results: a cell's last, and those of `display` and `console.table`.
'use strict';

const { Console } = require('node:console');
const { Writable } = require('node:stream');
const { inspect, types } = require('node:util');
const { emit } = require('./channel.js');

const [ROWS, COLUMNS] = [1000, 200];
const TEXT_ROWS = 60;
const PNG = Buffer.from('\x89PNG', 'latin1');

const isPlain = (value) => Object(value) === value && [Object.prototype, null].includes(Object.getPrototypeOf(value));

function tableValue(value) {
  if (value === null || value === undefined || Number.isNaN(value)) return null;
  if (['string', 'boolean'].includes(typeof value) || Number.isFinite(value)) return value;
  if (typeof value === 'bigint') return Number.isSafeInteger(Number(value)) ? Number(value) : String(value);
  return inspect(value, { breakLength: Infinity });
}

function table(records, wanted) {
  const kept = records.slice(0, ROWS);
  const all = wanted ?? [...new Set(kept.flatMap(Object.keys))];
  const columns = all.slice(0, COLUMNS).map(String);
  const row = (record) => columns.map((name) => (Object.hasOwn(record, name) ? tableValue(record[name]) : null));
  return { columns, rows: kept.map(row), total_rows: records.length, total_columns: all.length };
}

function result(value) {
  // Unlike `every`, `findIndex` sees an array's holes.
  const isTable = Array.isArray(value) && value.length > 0 && value.findIndex((row) => !isPlain(row)) < 0;
  return { text: inspect(value, { depth: 4 }), table: isTable ? table(value) : undefined };
}

function showMain(value) {
  emit('result', { main: true, ...result(value) });
}

// display(value), display(pngBytes), or display(textOrBytes, mediaType).
function display(value, type) {
  const bytes = types.isAnyArrayBuffer(value) ? Buffer.from(value) : viewed(value);
  type ??= bytes?.subarray(0, PNG.length).equals(PNG) ? 'image/png' : undefined;
  if (type === undefined) return emit('result', result(value));
  if (typeof type !== 'string' || !/^[\w.+-]+\/[\w.+-]+$/.test(type)) {
    throw new TypeError(`display's second argument is a media type, such as 'text/html', and not ${inspect(type)}`);
  }
  if (bytes) return emit('result', { text: `<${type}>`, binary: { [type]: bytes.toString('base64') } });
  if (typeof value !== 'string' && !type.endsWith('json')) {
    throw new TypeError(`display needs a string or bytes for ${type}`);
  }
  const text = typeof value === 'string' ? value : JSON.stringify(value);
  const isReadable = /^text\/(plain|markdown)$|json$/.test(type);
  return emit('result', { text: isReadable ? text : `<${type}>`, formats: { [type]: text } });
}

function viewed(value) {
  return ArrayBuffer.isView(value) ? Buffer.from(value.buffer, value.byteOffset, value.byteLength) : undefined;
}

function consoleTable(data, columns) {
  if (data === null || typeof data !== 'object') return console.log(data);
  const isList = Array.isArray(data) || types.isSet(data);
  const entries = isList ? [...[...data].entries()] : types.isMap(data) ? [...data] : Object.entries(data);
  const records = entries.map(([key, row]) => ({
    ...(isList ? {} : { '(index)': key }),
    ...(row !== null && typeof row === 'object' ? row : { Values: row }),
  }));
  let text = '';
  const write = (chunk, _, next) => {
    text += chunk;
    next();
  };
  const first = entries.slice(0, TEXT_ROWS);
  new Console(new Writable({ write })).table(isList ? first.map(([, row]) => row) : Object.fromEntries(first), columns);
  if (entries.length > TEXT_ROWS) text += `[${entries.length} rows]`;
  const wanted = columns && (isList ? columns : ['(index)', ...columns]);
  return emit('result', { text: text.trimEnd(), table: table(records, wanted) });
}

function install() {
  globalThis.display = display;
  console.table = consoleTable;
}

module.exports = { install, showMain };
