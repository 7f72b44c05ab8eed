// Runs cells one after another, and says how each ended.
'use strict';

const { inspect, types } = require('node:util');
const { Worker } = require('node:worker_threads');
const { IDLE, RUNNING, emit } = require('./channel.js');
const { Cell, Interrupted } = require('./cell.js');
const { describe } = require('./errors.js');
const modules = require('./modules.js');
const random = require('./random.js');
const results = require('./results.js');
const stdio = require('./stdio.js');

// A cell may put fake timers in place of the global ones.
const { setImmediate: nextTurn } = require('node:timers/promises');

const state = new Int32Array(new SharedArrayBuffer(4));
let watcher;
let current = null;

function serve(language) {
  Error.stackTraceLimit = 50;
  for (const part of [stdio, modules, random, results]) part.install();
  // The watcher hears of interrupts by its pipe.
  process.on('SIGINT', () => {});
  process.on('uncaughtException', uncaught);
  process.on('beforeExit', () => current?.drained());
  process.exit = exit;
  // So that the first cell finds the parsers loaded and compiled.
  new Cell(0, language, 'const warm = [1].map((n) => n + 1); warm').translate();

  let count = 0;
  const handlers = {
    ready: () => emit('ready', {}),
    cell: ({ env, code }) => begin(new Cell(++count, language, code), env),
    ping: () => watcher.postMessage('pong'),
    stopped,
  };
  watcher = new Worker(`${__dirname}/watcher.js`, { workerData: state, execArgv: [], stdout: true, stderr: true });
  watcher.on('message', (message) => handlers[message.kind](message));
  watcher.on('error', (error) => {
    process.stderr.write(`${inspect(error)}\n`);
    process.reallyExit(1);
  });
}

function begin(cell, env) {
  current = cell;
  for (const field of env) {
    const equals = field.indexOf('=');
    if (equals < 0) delete process.env[field];
    else process.env[field.slice(0, equals)] = field.slice(equals + 1);
  }
  process.exitCode = undefined;
  stdio.rewind();
  random.check();
  run(cell).then(
    () => end(cell, exited(process.exitCode)),
    (error) => end(cell, { error: describe(error, cell) }),
  );
}

async function run(cell) {
  let [value, isAssignment] = (await cell.start()) ?? [];
  if (types.isPromise(value) && !isAssignment) value = await value;
  await stdio.inputRead();
  if (cell === current && process.env.SANDTREE_SCRIPT) {
    // As `node FILE` would: until no timer, server or child is left.
    watcher.unref();
    await new Promise((resolve) => (cell.drained = resolve));
    // That timer or server is no result.
    if (typeof value?.unref === 'function') value = undefined;
  }
  // A promise that the cell rejected and left is reported at the end of this turn.
  await nextTurn();
  if (cell === current && value !== undefined) results.showMain(value);
}

function end(cell, outcome) {
  if (cell === current && Atomics.compareExchange(state, 0, RUNNING, IDLE) === RUNNING) report(outcome);
}

function stopped() {
  const { exitCode, line } = current;
  current.interrupted = true;
  Atomics.store(state, 0, IDLE);
  const error = { name: 'Interrupted', message: 'the cell was interrupted', line };
  report(exitCode === undefined ? { error } : exited(exitCode, line));
}

function report(outcome) {
  current.running = false;
  current = null;
  watcher.ref();
  emit('done', outcome);
}

function exited(code, line) {
  const status = Number(code ?? 0) & 0xff;
  if (!status) return {};
  return { error: { name: 'ExitStatus', message: `the code exited with code ${status}`, line }, exit_code: status };
}

// It ends the cell, or between cells the callback that called it, and keeps the context.
function exit(code) {
  if (code !== undefined) process.exitCode = code;
  if (current) {
    current.exitCode = process.exitCode ?? 0;
    current.line = describe(new Error(), current).line;
  }
  // Or a script's loop would be empty, and the process gone, before the watcher's answer.
  watcher.ref();
  watcher.postMessage('exit');
  for (;;) Atomics.wait(state, 0, Atomics.load(state, 0));
}

function uncaught(error) {
  if (error instanceof Interrupted || process.listenerCount('uncaughtException') > 1) return;
  const described = describe(error, current);
  const cell = current;
  if (cell && (described.origin ?? cell) === cell) {
    end(cell, { error: described });
    cell.interrupted = true;
  } else {
    process.stderr.write(`Uncaught ${described.traceback}\n`);
  }
}

module.exports = { serve };
