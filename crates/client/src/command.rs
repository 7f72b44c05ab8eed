//! Calls on one command.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use tokio::sync::Mutex;

use crate::{
    Error, Events, OutputOptions, Result,
    connection::{Connection, call},
    error::required,
    proto::{self, MAX_CHUNK_BYTES},
};

/// A handle to a command in one epoch of one sandbox. Dropping it leaves the command running.
#[derive(Clone)]
pub struct Command {
    connection: Connection,
    reference: proto::CommandRef,
    /// Where the next write starts, if that is known. The lock keeps clones' writes in order.
    input_offset: Arc<Mutex<Option<u64>>>,
}

impl Command {
    pub(crate) fn new(connection: Connection, reference: proto::CommandRef, input_offset: Option<u64>) -> Self {
        Self { connection, reference, input_offset: Arc::new(Mutex::new(input_offset)) }
    }

    pub fn id(&self) -> &str {
        &self.reference.command_id
    }

    pub fn reference(&self) -> &proto::CommandRef {
        &self.reference
    }

    fn target(&self) -> Option<proto::CommandRef> {
        Some(self.reference.clone())
    }

    pub async fn info(&self) -> Result<proto::Command> {
        let request = proto::GetCommandRequest { command: self.target() };
        required(call!(self.connection, Idempotent, commands.get_command(request)).await?.command)
    }

    /// Answers when the command has ended.
    pub async fn wait(&self) -> Result<proto::CommandResult> {
        let mut retry = self.connection.retry();
        loop {
            let request = proto::WaitCommandRequest { command: self.target() };
            match self.connection.check(self.connection.raw().commands().wait_command(request).await) {
                Ok(response) => return required(required(response.into_inner().command)?.result),
                Err(error) => retry.after(error).await?,
            }
            // A wait can outlast many restarts and is silent in between, so a short call shows that the daemon is back.
            self.info().await?;
            retry.reset();
        }
    }

    /// The output and then the end, carrying on from its offsets if the connection breaks.
    pub fn output(&self, options: OutputOptions) -> Events {
        Events::new(self.connection.clone(), proto::ReadOutputRequest { command: self.target(), ..options.0 }, None)
    }

    /// Answers when the guest has taken all of `data`. A command's input should have one writer at a time.
    pub async fn write_input(&self, data: impl Into<Bytes>) -> Result<()> {
        self.send_input(data.into(), false).await
    }

    /// Ends the input. A terminal gets its end-of-file character.
    pub async fn close_input(&self) -> Result<()> {
        self.send_input(Bytes::new(), true).await
    }

    async fn send_input(&self, mut data: Bytes, close: bool) -> Result<()> {
        let mut known = self.input_offset.lock().await;
        // Taken out, so that the write after a failed or cancelled one asks the daemon where the input stands.
        let mut offset = match known.take() {
            Some(offset) => offset,
            None => self.info().await?.stdin_bytes,
        };
        loop {
            let chunk = data.split_to(data.len().min(MAX_CHUNK_BYTES));
            let end = offset.saturating_add(chunk.len() as u64);
            let request = proto::WriteInputRequest { command: self.target(), offset: Some(offset), data: chunk, close };
            offset = call!(self.connection, Idempotent, commands.write_input(request)).await?.next_offset;
            if offset < end {
                return Err(Error::Protocol(format!("it took input up to byte {offset} of {end}")));
            }
            if data.is_empty() {
                *known = Some(offset);
                return Ok(());
            }
        }
    }

    /// Sends a Linux signal to the command's process group.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let request = proto::SignalCommandRequest { command: self.target(), signal };
        call!(self.connection, NotIdempotent, commands.signal_command(request)).await.map(drop)
    }

    /// Ends the whole process tree, a service's too, and answers when it is gone.
    pub async fn kill(&self) -> Result<proto::Command> {
        let request = proto::KillCommandRequest { command: self.target() };
        required(call!(self.connection, Idempotent, commands.kill_command(request)).await?.command)
    }

    pub async fn resize(&self, rows: u32, columns: u32) -> Result<()> {
        let size = Some(proto::TerminalSize { rows, columns });
        let request = proto::ResizeTerminalRequest { command: self.target(), size };
        call!(self.connection, Idempotent, commands.resize_terminal(request)).await.map(drop)
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Command").field(&self.reference).finish()
    }
}
