// The thread that reads requests and interrupts, since the main one may be in a loop that never ends.
'use strict';

const { Session } = require('node:inspector');
const { Socket } = require('node:net');
const { parentPort, workerData: state } = require('node:worker_threads');
const { REQUESTS, INTERRUPTS, IDLE, RUNNING, STOPPING } = require('./channel.js');

// How long the main thread has to show that it is only waiting.
const PATIENCE_MS = 200;

const read = (fd) => new Socket({ fd, readable: true, writable: false });

// Unwinds whatever the main thread is running, with no `catch` or `finally`.
function terminate() {
  const session = new Session();
  session.connectToMainThread();
  return new Promise((resolve) => session.post('Runtime.terminateExecution', resolve)).then(() => session.disconnect());
}

let answer = () => {};
function answers() {
  parentPort.postMessage({ kind: 'ping' });
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, PATIENCE_MS, false);
    answer = () => {
      clearTimeout(timer);
      resolve(true);
    };
  });
}

async function stop({ busy }) {
  const inCell = Atomics.compareExchange(state, 0, RUNNING, STOPPING) === RUNNING;
  if (busy) await terminate();
  if (!inCell) return;
  while (!(await answers())) await terminate();
  parentPort.postMessage({ kind: 'stopped' });
}

let rest = '';
let env = [];
let codeIsNext = false;
const requests = read(REQUESTS).setEncoding('utf8');
requests.on('end', () => process.kill(process.pid, 'SIGKILL'));
requests.on('data', (text) => {
  const fields = (rest + text).split('\0');
  rest = fields.pop();
  for (const field of fields) {
    if (codeIsNext) {
      Atomics.compareExchange(state, 0, IDLE, RUNNING);
      parentPort.postMessage({ kind: 'cell', env, code: field });
      [env, codeIsNext] = [[], false];
    } else if (field) {
      env.push(field);
    } else {
      codeIsNext = true;
    }
  }
});

// Only after the request that it is meant for, which may be ready at the same moment.
read(INTERRUPTS).on('data', () => setImmediate(stop, { busy: false }));
parentPort.on('message', (message) => (message === 'pong' ? answer() : stop({ busy: true })));
parentPort.postMessage({ kind: 'ready' });
