// The standard streams, made to outlast a cell that is stopped in the middle of using them.
'use strict';

const { createReadStream } = require('node:fs');
const { writeAll } = require('./channel.js');

let stdin;

function install() {
  for (const stream of [process.stdout, process.stderr]) {
    stream._handle?.setBlocking(true);
    // A stream's own `write` would wait for ever for one that was stopped, and might end after its cell.
    stream.write = (data, encoding, callback) => {
      if (typeof encoding === 'function') [encoding, callback] = [undefined, encoding];
      writeAll(stream.fd, Buffer.from(data, encoding));
      if (callback) process.nextTick(callback, null);
      return true;
    };
  }
  const get = () => (stdin ??= createReadStream(null, { fd: 0, autoClose: false }));
  Object.defineProperty(process, 'stdin', { get, configurable: true, enumerable: true });
}

// Each cell has its own input, and so its own stream.
function rewind() {
  stdin?.pause().removeAllListeners();
  stdin = undefined;
}

// Waits while the cell's listeners are being given its input.
function inputRead() {
  if (!stdin || stdin.readableEnded || stdin.destroyed) return undefined;
  if (!stdin.readableFlowing && !stdin.listenerCount('readable')) return undefined;
  return new Promise((resolve) => ['end', 'pause', 'close'].forEach((event) => stdin.once(event, resolve)));
}

module.exports = { install, rewind, inputRead };
