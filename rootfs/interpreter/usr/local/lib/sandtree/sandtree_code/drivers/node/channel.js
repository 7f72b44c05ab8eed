// The driver's pipes to the broker, and the state that its two threads share.
'use strict';

const { writeSync } = require('node:fs');
const { toUSVString } = require('node:util');

const REQUESTS = 3;
const EVENTS = 4;
const INTERRUPTS = 5;

// IDLE ─request─▶ RUNNING ─the cell's end─▶ IDLE
//                    └─an interrupt or process.exit─▶ STOPPING ─"stopped"─▶ IDLE
const [IDLE, RUNNING, STOPPING] = [0, 1, 2];

// A blank line that fills the pipe. Once it is written the broker has read the result, so no output can overtake that.
const FLUSH = Buffer.from(`${' '.repeat(1 << 16)}\n`);

const { stringify } = JSON;
const nap = new Int32Array(new SharedArrayBuffer(4));

function writeAll(descriptor, bytes) {
  for (let written = 0; written < bytes.length; ) {
    try {
      written += writeSync(descriptor, bytes, written);
    } catch (error) {
      // A child that shares the pipe may have made it non-blocking.
      if (error.code !== 'EAGAIN') throw error;
      Atomics.wait(nap, 0, 0, 1);
    }
  }
}

function emit(kind, value) {
  // Half a surrogate pair is not valid in the broker's JSON.
  const line = stringify({ [kind]: value }, (_, part) => (typeof part === 'string' ? toUSVString(part) : part));
  // The first line feed ends an event that an interrupt cut short.
  writeAll(EVENTS, Buffer.from(`\n${line}\n`));
  if (kind === 'result' && !value.main) writeAll(EVENTS, FLUSH);
}

module.exports = { REQUESTS, INTERRUPTS, IDLE, RUNNING, STOPPING, emit, writeAll };
