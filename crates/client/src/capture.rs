//! Collected output, in bounded memory.

use std::{borrow::Cow, collections::VecDeque, time::Duration};

use crate::proto::{self, EndReason};

/// How much of a stream's start is kept, and how much of its end.
const KEPT_BYTES: usize = 8 << 20;

/// A command that has ended, with its output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunResult {
    pub stdout: Captured,
    pub stderr: Captured,
    pub result: proto::CommandResult,
    pub command: proto::Command,
}

impl RunResult {
    /// As a shell reports it: the exit status, or 128 plus the signal.
    pub fn exit_code(&self) -> i32 {
        self.result.exit_code
    }

    pub fn success(&self) -> bool {
        self.result.reason() == EndReason::Exited && self.exit_code() == 0
    }

    pub fn timed_out(&self) -> bool {
        self.result.reason() == EndReason::TimedOut
    }

    pub fn out_of_memory(&self) -> bool {
        self.result.reason() == EndReason::OutOfMemory
    }

    pub fn duration(&self) -> Duration {
        self.result.duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
    }
}

/// One output stream: all of it, or its first 8 MiB and its last 8 MiB. [`Sandbox::run`](crate::Sandbox::run) gives
/// a standard output that is not whole only if it is told to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Captured {
    pub bytes: Vec<u8>,
    /// How many bytes are missing from the middle.
    pub dropped_bytes: u64,
    /// Where in `bytes` they are missing, if any are.
    pub dropped_at: Option<usize>,
}

impl Captured {
    /// Bytes that are not UTF-8 become U+FFFD. Where some are missing, a line says how many.
    pub fn text(&self) -> Cow<'_, str> {
        let Some((head, tail)) = self.dropped_at.and_then(|at| self.bytes.split_at_checked(at)) else {
            return String::from_utf8_lossy(&self.bytes);
        };
        let [head, tail] = [head, tail].map(String::from_utf8_lossy);
        format!("{head}\n[{} bytes are missing here]\n{tail}", self.dropped_bytes).into()
    }
}

#[derive(Default)]
pub(crate) struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped_bytes: u64,
}

impl Capture {
    /// Adds `data`, which follows `gap` bytes that the daemon dropped.
    pub fn push(&mut self, gap: u64, data: &[u8]) {
        if gap > 0 {
            // There is only ever one hole, so what lies between two of them goes too.
            self.dropped_bytes = self.dropped_bytes.saturating_add(gap).saturating_add(self.tail.len() as u64);
            self.tail.clear();
        }
        let room = if self.dropped_bytes == 0 { KEPT_BYTES - self.head.len() } else { 0 };
        let (head, tail) = data.split_at(room.min(data.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(KEPT_BYTES);
        self.tail.drain(..excess);
        self.dropped_bytes = self.dropped_bytes.saturating_add(excess as u64);
    }

    pub fn finish(self) -> Captured {
        let Self { head: mut bytes, tail, dropped_bytes } = self;
        let dropped_at = (dropped_bytes > 0).then_some(bytes.len());
        bytes.extend(tail);
        Captured { bytes, dropped_bytes, dropped_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture(data: &[u8]) -> Captured {
        let mut capture = Capture::default();
        data.chunks(999_983).for_each(|chunk| capture.push(0, chunk));
        capture.finish()
    }

    #[test]
    fn output_is_whole_up_to_the_limit_and_loses_only_its_middle_past_it() {
        let data: Vec<u8> = (0..=250).cycle().take(2 * KEPT_BYTES + 5).collect();
        let whole = capture(&data[..2 * KEPT_BYTES]);
        assert!(whole.bytes == data[..2 * KEPT_BYTES] && whole.dropped_at.is_none());
        let cut = capture(&data);
        assert_eq!((cut.dropped_bytes, cut.dropped_at), (5, Some(KEPT_BYTES)));
        assert!(cut.bytes == [&data[..KEPT_BYTES], &data[KEPT_BYTES + 5..]].concat());
    }

    #[test]
    fn the_daemons_gaps_merge_into_one_that_counts_every_missing_byte() {
        let mut capture = Capture::default();
        capture.push(0, b"start");
        capture.push(10, b"middle");
        capture.push(100, b"end");
        let captured = capture.finish();
        assert_eq!(captured, Captured { bytes: b"startend".into(), dropped_bytes: 116, dropped_at: Some(5) });
        assert_eq!(captured.text(), "start\n[116 bytes are missing here]\nend");
    }
}
