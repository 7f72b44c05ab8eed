// A `Math.random` that takes a new seed in each fork, which V8's own cannot be given.
'use strict';

const { randomFillSync, randomUUID, webcrypto } = require('node:crypto');
const { closeSync, openSync, readSync } = require('node:fs');
const { hostname } = require('node:os');

// Asking for the host's name costs as much as hundreds of numbers.
const NUMBERS_PER_CHECK = 1024;
const CACHED_UUIDS = 128;

const words = new Uint32Array(4);
const later = queueMicrotask;
let host;
let unchecked = 0;
let willExpire = false;

// A fork has a new name, and a rollback doesn't.
function reseedInFork() {
  if (host === hostname()) return;
  host = hostname();
  // OpenSSL's generator is in the snapshot too. The kernel's has been reseeded.
  const source = openSync('/dev/urandom');
  const noise = new Uint8Array(64);
  readSync(source, words);
  readSync(source, noise);
  closeSync(source);
  stirCrypto(noise);
}

// Node has no call that reseeds OpenSSL. But the state that a request leaves depends on how many blocks it took, so
// requests of random lengths make `randomUUID` and `randomBytes` differ. Keys come from another generator.
function stirCrypto(noise) {
  for (const byte of noise) randomFillSync(new Uint8Array(16 * (1 + (byte % 16))));
  for (let used = 0; used < CACHED_UUIDS; used++) randomUUID();
}

// Chris Doty-Humphrey's SFC32.
function next() {
  const result = (words[0] + words[1] + words[3]++) >>> 0;
  words[0] = words[1] ^ (words[1] >>> 9);
  words[1] = words[2] + (words[2] << 3);
  words[2] = ((words[2] << 21) | (words[2] >>> 11)) + result;
  return result;
}

function expire() {
  [unchecked, willExpire] = [0, false];
}

// Before each cell, so that a rollback gives the same numbers again.
function check() {
  expire();
  reseedInFork();
}

function random() {
  if (unchecked === 0) {
    reseedInFork();
    unchecked = NUMBERS_PER_CHECK;
    // So each callback checks for itself.
    if (!willExpire) later(expire);
    willExpire = true;
  }
  unchecked--;
  return ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
}

function install() {
  Math.random = random;
  // Node.js 18 has this global only in its own REPL.
  if (!globalThis.crypto) globalThis.crypto = webcrypto;
}

module.exports = { install, check };
