//! A command's output as one stream, however many calls it takes to read it.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures::{StreamExt, TryStreamExt, stream};
use tonic::Streaming;

use crate::{
    Error, Result, RunResult, Stream,
    capture::Capture,
    connection::Connection,
    error::required,
    proto::{self, OutputStream, read_output_response, run_command_response},
    retry::Retry,
};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    Stdout(proto::Output),
    Stderr(proto::Output),
    /// Comes after the last byte of output, with `result` set.
    Ended(Box<proto::Command>),
}

/// A [`futures::Stream`] of a command's [`Event`]s. No byte comes twice.
pub struct Events(Stream<Event>);

/// One call's messages. `None` is an event that this version doesn't know.
type Messages = Stream<Option<Event>>;

struct Reader {
    connection: Connection,
    /// Its offsets are always those of the next bytes that the caller should get.
    request: proto::ReadOutputRequest,
    messages: Option<Messages>,
    retry: Retry,
    ended: bool,
}

fn output_event(output: proto::Output) -> Option<Event> {
    match output.stream() {
        OutputStream::Stdout => Some(Event::Stdout(output)),
        OutputStream::Stderr => Some(Event::Stderr(output)),
        OutputStream::Unspecified => None,
    }
}

impl Events {
    pub(crate) fn new(connection: Connection, request: proto::ReadOutputRequest, messages: Option<Messages>) -> Self {
        let reader = Reader { retry: connection.retry(), connection, request, messages, ended: false };
        let events =
            stream::try_unfold(
                reader,
                |mut reader| async move { Ok(reader.next().await?.map(|event| (event, reader))) },
            );
        Self(events.boxed())
    }

    pub(crate) fn of_run(
        connection: Connection,
        command: proto::CommandRef,
        lossless: bool,
        messages: Streaming<proto::RunCommandResponse>,
    ) -> Self {
        let messages = connection.stream(messages, |message| match message.event? {
            run_command_response::Event::Started(_) => None,
            run_command_response::Event::Output(output) => output_event(output),
            run_command_response::Event::Ended(command) => Some(Event::Ended(command.into())),
        });
        let request = proto::ReadOutputRequest { command: Some(command), lossless, ..Default::default() };
        Self::new(connection, request, Some(messages))
    }

    /// The next event, or `None` after the last. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        self.0.try_next().await
    }

    /// Reads to the command's end, keeping the first 8 MiB and the last 8 MiB of each stream.
    pub async fn collect(mut self) -> Result<RunResult> {
        let (mut stdout, mut stderr) = (Capture::default(), Capture::default());
        while let Some(event) = self.next().await? {
            match event {
                Event::Stdout(output) => stdout.push(output.dropped_bytes, &output.data),
                Event::Stderr(output) => stderr.push(output.dropped_bytes, &output.data),
                Event::Ended(command) => {
                    let result = required(command.result)?;
                    return Ok(RunResult {
                        stdout: stdout.finish(),
                        stderr: stderr.finish(),
                        result,
                        command: *command,
                    });
                }
            }
        }
        Err(Error::Invalid("the command has not ended, so it has no result to collect".into()))
    }
}

impl futures::Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Event>> {
        while !self.ended {
            match self.receive().await {
                Ok(Some(event)) => {
                    self.retry.reset();
                    return Ok(Some(event));
                }
                Ok(None) => {}
                Err(error) => {
                    // A silent command can outlast many restarts, so having been let in counts as progress.
                    if self.messages.take().is_some() && matches!(error, Error::Unreachable { .. }) {
                        self.retry.reset();
                    }
                    self.retry.after(error).await?;
                }
            }
        }
        Ok(None)
    }

    async fn receive(&mut self) -> Result<Option<Event>> {
        let messages = match &mut self.messages {
            Some(messages) => messages,
            None => {
                let response = self.connection.raw().commands().read_output(self.request.clone()).await;
                let messages = self.connection.check(response)?.into_inner();
                self.messages.insert(self.connection.stream(messages, |message| match message.event? {
                    read_output_response::Event::Output(output) => output_event(output),
                    read_output_response::Event::Ended(command) => Some(Event::Ended(command.into())),
                }))
            }
        };
        let Some(event) = messages.try_next().await? else {
            self.ended = self.request.no_wait;
            return if self.ended { Ok(None) } else { Err(Error::Protocol("the output stopped with no end".into())) };
        };
        match &event {
            Some(Event::Stdout(output)) => advance(&mut self.request.stdout_offset, output)?,
            Some(Event::Stderr(output)) => advance(&mut self.request.stderr_offset, output)?,
            Some(Event::Ended(_)) => self.ended = true,
            None => {}
        }
        Ok(event)
    }
}

fn advance(offset: &mut u64, output: &proto::Output) -> Result<()> {
    if offset.checked_add(output.dropped_bytes) != Some(output.offset) {
        return Err(Error::Protocol(format!("output jumped from byte {offset} to byte {}", output.offset)));
    }
    *offset = output.offset.saturating_add(output.data.len() as u64);
    Ok(())
}
