//! One client's place in a command's output.

use std::sync::Arc;

use bytes::Bytes;
use sandtree_common::{Result, bail};

use super::Command;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Follow {
    /// Stop at what is there now.
    No,
    /// To the end, skipping what the logs have dropped.
    Yes,
    /// To the end, holding the command back so that nothing is dropped.
    Lossless,
}

#[derive(Debug)]
pub enum Event {
    Output { is_stderr: bool, offset: u64, data: Bytes, dropped_bytes: u64 },
    Ended,
}

#[derive(Debug)]
pub struct Reader {
    pub command: Arc<Command>,
    offsets: [u64; 2],
    /// Where to stop.
    limits: [u64; 2],
    /// The stream that was read last. They take turns, so that a flood on one doesn't hide the other.
    last: usize,
    hold: Option<u64>,
    follow: Follow,
    done: bool,
}

impl Reader {
    pub fn new(command: Arc<Command>, offsets: [u64; 2], follow: Follow) -> Result<Self> {
        let ends = command.logs.each_ref().map(|log| log.end());
        if let Some((offset, end)) = offsets.iter().zip(ends).find(|(offset, end)| *offset > end) {
            bail!(InvalidArgument, "offset {offset} is past the {end} bytes that the stream has");
        }
        let limits = if follow == Follow::No && !command.has_ended() { ends } else { [u64::MAX; 2] };
        let hold = (follow == Follow::Lossless).then(rand::random);
        let reader = Self { command, offsets, limits, last: 1, hold, follow, done: false };
        reader.move_hold();
        Ok(reader)
    }

    fn move_hold(&self) {
        if let Some(key) = self.hold {
            self.command.holds.send_modify(|holds| {
                holds.insert(key, self.offsets);
            });
        }
    }

    pub async fn next(&mut self) -> Result<Option<Event>> {
        let command = self.command.clone();
        let link = &command.task.link;
        while !self.done {
            let mut progress = command.progress.subscribe();
            let [mut stdout, mut stderr] = command.logs.each_ref().map(|log| log.watch());
            // Before the logs are looked at, or output that came in between would follow the end.
            let ended = command.has_ended();
            for stream in [1 - self.last, self.last] {
                if self.offsets[stream] < command.logs[stream].end().min(self.limits[stream]) {
                    // A rollback or a deletion removes the logs.
                    return self.read(stream).await.map(Some).map_err(|error| link.ended().unwrap_or(error));
                }
            }
            if ended || self.follow == Follow::No {
                self.done = true;
                return Ok((self.limits == [u64::MAX; 2]).then_some(Event::Ended));
            }
            let news = async {
                tokio::select! {
                    _ = progress.changed() => Ok(()),
                    _ = stdout.changed() => Ok(()),
                    _ = stderr.changed() => Ok(()),
                }
            };
            self.command.while_responsive(news).await?;
        }
        Ok(None)
    }

    async fn read(&mut self, stream: usize) -> Result<Event> {
        let chunk = self.command.logs[stream].read(self.offsets[stream]).await?;
        let dropped_bytes = chunk.offset - self.offsets[stream];
        self.offsets[stream] = chunk.offset + chunk.data.len() as u64;
        self.last = stream;
        self.move_hold();
        Ok(Event::Output { is_stderr: stream == 1, offset: chunk.offset, data: chunk.data, dropped_bytes })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(key) = self.hold {
            self.command.holds.send_modify(|holds| {
                holds.remove(&key);
            });
        }
    }
}
