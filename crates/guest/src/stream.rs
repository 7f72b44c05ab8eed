//! Bytes at offsets: what makes a task's input and outputs safe to send twice.

use std::{
    collections::VecDeque,
    io,
    os::fd::AsFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::{Buf, Bytes};
use sandtree_proto::v1::MAX_CHUNK_BYTES;

use crate::failure::{Reason, Result, failure, invalid};

/// An output may always hold this much, so that stalled tasks can't stop another.
const GUARANTEED_BYTES: usize = 32 << 10;
/// It may grow to a whole chunk while all outputs together hold less than this.
const SHARED_BYTES: usize = 12 << 20;
/// Input that was sent ahead of its answers is refused past this.
const MAX_INPUT_BYTES: usize = 8 << 20;
/// Shorter input is copied, since it would keep the whole buffer that it came in.
const SHORT_INPUT_BYTES: usize = 16 << 10;

static ALL_OUTPUT_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Output that has not been acknowledged: `sent`, then `unsent`.
#[derive(Default)]
pub struct Output {
    start: u64,
    sent: Bytes,
    unsent: Vec<u8>,
}

impl Output {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.sent.len() + self.unsent.len()
    }

    /// How much one output may hold now.
    pub fn capacity() -> usize {
        if ALL_OUTPUT_BYTES.load(Relaxed) < SHARED_BYTES { MAX_CHUNK_BYTES } else { GUARANTEED_BYTES }
    }

    pub fn has_capacity(&self) -> bool {
        self.len() < Self::capacity()
    }

    /// As [`Self::push`], with no copy if nothing else waits to be sent.
    pub fn push_whole(&mut self, data: Vec<u8>) {
        if !self.unsent.is_empty() {
            return self.push(&data);
        }
        ALL_OUTPUT_BYTES.fetch_add(data.len(), Relaxed);
        self.unsent = data;
    }

    pub fn push(&mut self, data: &[u8]) {
        self.unsent.extend_from_slice(data);
        ALL_OUTPUT_BYTES.fetch_add(data.len(), Relaxed);
    }

    /// One read, straight into the buffer, which grows only by what is waiting.
    pub fn read_from(&mut self, fd: impl AsFd) -> io::Result<usize> {
        let waiting = usize::try_from(rustix::io::ioctl_fionread(&fd).unwrap_or(0)).unwrap_or(0);
        self.unsent.reserve(waiting.clamp(64, MAX_CHUNK_BYTES));
        let count = rustix::io::read(fd, rustix::buffer::spare_capacity(&mut self.unsent))?;
        ALL_OUTPUT_BYTES.fetch_add(count, Relaxed);
        Ok(count)
    }

    /// As [`Self::read_from`], for a socket, in which far more can wait than in a pipe.
    pub fn read_at_most(&mut self, fd: impl AsFd, max_bytes: usize) -> io::Result<usize> {
        let waiting = usize::try_from(rustix::io::ioctl_fionread(&fd).unwrap_or(0)).unwrap_or(0);
        let held = self.unsent.len();
        self.unsent.resize(held + waiting.clamp(64, max_bytes), 0);
        let read = rustix::io::read(fd, &mut self.unsent[held..]);
        self.unsent.truncate(held + read.unwrap_or(0));
        ALL_OUTPUT_BYTES.fetch_add(self.unsent.len() - held, Relaxed);
        Ok(read?)
    }

    /// How many held bytes lie before `offset`.
    pub fn position(&self, offset: u64) -> Result<usize> {
        let position = offset.checked_sub(self.start).and_then(|position| usize::try_from(position).ok());
        position.filter(|&position| position <= self.len()).ok_or_else(|| {
            let end = self.start + self.len() as u64;
            invalid(format!("offset {offset} is outside the output that is held, {} to {end}", self.start))
        })
    }

    pub fn acknowledge(&mut self, count: usize) {
        let of_sent = count.min(self.sent.len());
        // An empty slice lets go of the allocation, which `advance` would keep.
        self.sent = self.sent.slice(of_sent..);
        if self.sent.is_empty() {
            self.sent = Bytes::new();
        }
        self.unsent.drain(..count - of_sent);
        self.start += count as u64;
        ALL_OUTPUT_BYTES.fetch_sub(count, Relaxed);
    }

    /// The first bytes held, which stay until they are acknowledged.
    pub fn chunk(&mut self) -> Bytes {
        if self.sent.is_empty() {
            self.sent = std::mem::take(&mut self.unsent).into();
        }
        self.sent.slice(..self.sent.len().min(MAX_CHUNK_BYTES))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        ALL_OUTPUT_BYTES.fetch_sub(self.len(), Relaxed);
    }
}

/// Input that was taken from the daemon and that the task has not consumed.
#[derive(Default)]
pub struct Input {
    received: u64,
    consumed: u64,
    /// None is empty.
    held: VecDeque<Bytes>,
    /// No more will come.
    closed: bool,
    /// No more will be consumed.
    broken: bool,
    /// The consumer has a buffer of its own.
    unbuffered: bool,
}

impl Input {
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The first bytes held, and empty only if there are none.
    pub fn held(&self) -> &[u8] {
        self.held.front().map_or(&[], |piece| &piece[..])
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn answer_when_consumed(&mut self) {
        self.unbuffered = true;
    }

    /// Takes what is new in `data`, and returns the offset of its end.
    pub fn write(&mut self, offset: u64, data: &Bytes, close: bool) -> Result<u64> {
        if data.len() > MAX_CHUNK_BYTES {
            return Err(invalid(format!("{} bytes of input at once; the limit is {MAX_CHUNK_BYTES}", data.len())));
        }
        let Some(seen) = self.received.checked_sub(offset) else {
            return Err(if self.broken {
                input_closed()
            } else {
                invalid(format!("input at offset {offset} leaves a gap after the {} bytes taken", self.received))
            });
        };
        let new = usize::try_from(seen).ok().and_then(|seen| data.get(seen..)).unwrap_or_default();
        if !new.is_empty() && (self.closed || self.broken) {
            return Err(input_closed());
        }
        if !new.is_empty() && self.received - self.consumed + new.len() as u64 > MAX_INPUT_BYTES as u64 {
            return Err(failure(Reason::LimitReached, format!("{MAX_INPUT_BYTES} bytes of input are still unread")));
        }
        if new.len() >= SHORT_INPUT_BYTES {
            self.held.push_back(data.slice_ref(new));
        } else if !new.is_empty() {
            let last = self.held.pop_back_if(|last| last.len() < SHORT_INPUT_BYTES).unwrap_or_default();
            self.held.push_back([&last[..], new].concat().into());
        }
        self.received += new.len() as u64;
        self.closed |= close;
        Ok(offset + data.len() as u64)
    }

    /// The answer to a write that ended at `end`. Holding it back is what slows the sender.
    pub fn answer(&self, end: u64) -> Option<Result<u64>> {
        if end <= self.consumed + if self.unbuffered { 0 } else { MAX_CHUNK_BYTES as u64 } {
            Some(Ok(self.received))
        } else {
            self.broken.then(|| Err(input_closed()))
        }
    }

    /// At most as many as [`Self::held`] gave.
    pub fn consume(&mut self, count: usize) {
        if let Some(first) = self.held.front_mut() {
            first.advance(count);
        }
        self.held.pop_front_if(|first| first.is_empty());
        self.consumed += count as u64;
    }

    /// Consumes all that [`Self::held`] would give.
    pub fn take(&mut self) -> Option<Bytes> {
        self.held.pop_front().inspect(|piece| self.consumed += piece.len() as u64)
    }

    pub fn abandon(&mut self) {
        self.broken = true;
        self.held = VecDeque::new();
    }
}

fn input_closed() -> sandtree_proto::guest::v1::Failure {
    failure(Reason::InputClosed, "the input is closed")
}
