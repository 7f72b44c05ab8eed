//! One client's place in a cell's events.

use std::sync::Arc;

use bytes::BytesMut;
use sandtree_common::{Error, Reason, Result};
use sandtree_proto::v1::{self, CellStatus, run_code_response::Event};

use super::events::{self, LINE_BYTES};
use crate::commands::{self, Cause, Command, Follow, Reader};

const SIGINT: i32 = 2;
/// The interpreter keeps below it, and a guest that has replaced it must not fill a client's memory.
const CELL_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct Cell {
    /// The interpreter prints less than a command's log keeps, so a reader misses nothing however late it comes.
    reader: Reader,
    /// From the start of a line.
    unread: BytesMut,
    /// How much of that has no line's end.
    searched: usize,
    /// Where it starts in the output.
    offset: u64,
    /// Held back until the command has ended, which may take a checkpoint.
    end: Option<v1::CellEnd>,
}

impl Cell {
    pub fn new(command: Arc<Command>, offset: u64) -> Result<Self> {
        let reader = Reader::new(command, [offset, 0], Follow::Yes)?;
        Ok(Self { reader, unread: BytesMut::new(), searched: 0, offset, end: None })
    }

    pub async fn next(&mut self) -> Result<Option<v1::RunCodeResponse>> {
        let event = loop {
            if let Some(at) = self.unread[self.searched..].iter().position(|&byte| byte == b'\n') {
                let line = self.unread.split_to(std::mem::take(&mut self.searched) + at + 1);
                self.offset += line.len() as u64;
                if self.offset > CELL_BYTES {
                    return Err(too_much());
                }
                match events::event(checked(&line)?)? {
                    Some(Event::Ended(end)) => self.end = Some(end),
                    Some(event) => break event,
                    None => {}
                }
                continue;
            }
            self.searched = checked(&self.unread)?.len();
            match self.reader.next().await? {
                Some(commands::Event::Output { is_stderr: true, .. }) => {}
                Some(commands::Event::Output { data, dropped_bytes: 0, .. }) => self.unread.extend(data),
                Some(commands::Event::Output { .. }) => return Err(too_much()),
                Some(commands::Event::Ended) => break Event::Ended(self.ended().await?),
                None => return Ok(None),
            }
        };
        Ok(Some(v1::RunCodeResponse { event: Some(event), offset: self.offset }))
    }

    async fn ended(&mut self) -> Result<v1::CellEnd> {
        if let Some(end) = self.end.take() {
            return Ok(end);
        }
        let command = &self.reader.command;
        let ending = command.progress().ending().ok_or_else(|| Error::internal("the cell's command has not ended"))?;
        let (status, name, message, exit_code) = match ending.cause {
            Cause::TimedOut => (CellStatus::TimedOut, "Timeout", "the interpreter did not end the cell in time", 124),
            cause if cause == Cause::Killed || ending.signal == SIGINT => {
                (CellStatus::Interrupted, "Interrupted", "the cell was interrupted", ending.exit_code)
            }
            _ => return Err(super::failed(ending.exit_code, &command.logs[1].last_text(500).await)),
        };
        let error = Some(v1::CodeError { name: name.into(), message: message.into(), ..Default::default() });
        let duration = ending.duration.try_into().ok();
        Ok(v1::CellEnd { status: status.into(), error, exit_code, duration, ..Default::default() })
    }
}

fn checked(line: &[u8]) -> Result<&[u8]> {
    if line.len() > LINE_BYTES { Err(too_much()) } else { Ok(line) }
}

fn too_much() -> Error {
    Error::new(Reason::InterpreterFailed, "the interpreter printed more than it may")
}
