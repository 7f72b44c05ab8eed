//! The code interpreter: cells, and the contexts that keep their state.

use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;

use crate::{
    CellStatus, Command, Error, Result, Sandbox, Stream,
    connection::{call, request_id},
    error::required,
    options::wire_duration,
    proto::{self, run_code_response::Event},
};

const SIGINT: i32 = 2;

/// A cell to run. With no context, it runs in that of the template's language.
#[derive(Clone, Debug)]
#[must_use]
pub struct CodeOptions(proto::RunCodeRequest);

impl CodeOptions {
    pub fn new(code: impl Into<String>) -> Self {
        Self(proto::RunCodeRequest { code: code.into(), ..Default::default() })
    }

    /// One of [`proto::LANGUAGES`].
    pub fn language(mut self, language: impl Into<String>) -> Self {
        self.0.language = language.into();
        self
    }

    /// It is made if there is none of this name.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.0.context = name.into();
        self
    }

    /// Zero is none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = wire_duration(timeout);
        self
    }

    /// For this cell alone.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    pub fn stdin(mut self, data: impl Into<Bytes>) -> Self {
        self.0.stdin = data.into();
        self
    }

    /// In place of a random one, for a caller that may itself restart and ask again.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

impl From<&str> for CodeOptions {
    fn from(code: &str) -> Self {
        Self::new(code)
    }
}

/// The guest chose all of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum CellEvent {
    Stdout(String),
    Stderr(String),
    Result(proto::CodeResult),
    /// The last.
    Ended(proto::CellEnd),
}

/// A cell that has started. Dropping it ends nothing.
pub struct Cell {
    command: Command,
    responses: Stream<proto::RunCodeResponse>,
}

/// All that a cell gave. A stream that was cut ends with a line that says so, and `end.truncated` is set.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Execution {
    pub stdout: String,
    pub stderr: String,
    pub results: Vec<proto::CodeResult>,
    pub end: proto::CellEnd,
}

impl Execution {
    pub fn success(&self) -> bool {
        self.end.status() == CellStatus::Ok
    }

    /// The value of the last expression.
    pub fn value(&self) -> Option<&proto::CodeResult> {
        self.results.iter().rfind(|result| result.main)
    }

    /// That value, as text.
    pub fn text(&self) -> Option<&str> {
        self.value().map(|result| result.text.as_str())
    }

    /// Adds an event. Returns whether it was the last.
    pub fn push(&mut self, event: CellEvent) -> bool {
        let last = matches!(event, CellEvent::Ended(_));
        match event {
            CellEvent::Stdout(text) => self.stdout += &text,
            CellEvent::Stderr(text) => self.stderr += &text,
            CellEvent::Result(result) => self.results.push(result),
            CellEvent::Ended(end) => self.end = end,
        }
        last
    }
}

impl Cell {
    /// The command that it is.
    pub fn command(&self) -> &Command {
        &self.command
    }

    /// As Ctrl-C would. The context stays, unless the code won't stop.
    pub fn interrupt(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let command = self.command.clone();
        async move { command.signal(SIGINT).await }
    }

    /// The next event, or `None` after the last. None comes twice, and it is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<CellEvent>> {
        while let Some(response) = self.responses.try_next().await? {
            return Ok(Some(match response.event {
                Some(Event::Stdout(text)) => CellEvent::Stdout(text),
                Some(Event::Stderr(text)) => CellEvent::Stderr(text),
                Some(Event::Result(result)) => CellEvent::Result(result),
                Some(Event::Ended(end)) => CellEvent::Ended(end),
                Some(Event::Started(_)) | None => continue,
            }));
        }
        Ok(None)
    }

    pub async fn collect(mut self) -> Result<Execution> {
        let mut execution = Execution::default();
        while let Some(event) = self.next().await? {
            if execution.push(event) {
                return Ok(execution);
            }
        }
        Err(Error::Protocol("the cell stopped with no end".into()))
    }
}

impl Sandbox {
    /// Runs a cell to its end. Code that fails, or reaches a time-out that `options` sets, is no error.
    /// Reaching the sandbox's default time-out is [`Error::TimedOut`].
    pub async fn run_code(&self, options: impl Into<CodeOptions>) -> Result<Execution> {
        let options = options.into();
        let chose_timeout = options.0.timeout.is_some();
        let ran = self.stream_code(options).await?.collect().await?;
        if ran.end.status() == CellStatus::TimedOut && !chose_timeout { Err(Error::TimedOut) } else { Ok(ran) }
    }

    pub async fn stream_code(&self, options: impl Into<CodeOptions>) -> Result<Cell> {
        let mut request = proto::RunCodeRequest { sandbox_id: self.id().into(), ..options.into().0 };
        if request.request_id.is_empty() {
            request.request_id = request_id();
        }
        let mut responses = self.connection.resuming_stream(
            request,
            |raw, request| async move { raw.code().run_code(request).await },
            |request, response| request.offset = response.offset,
        );
        match responses.try_next().await?.and_then(|response| response.event) {
            Some(Event::Started(command)) => {
                Ok(Cell { command: Command::new(self.connection.clone(), command, None), responses })
            }
            _ => Err(Error::Protocol("it didn't say that the cell had started".into())),
        }
    }

    /// Answers when it is ready. An empty language or folder is the sandbox's default.
    pub async fn create_context(&self, name: &str, language: &str, cwd: &str) -> Result<proto::Context> {
        let (sandbox_id, name, language, cwd) = (self.id().into(), name.into(), language.into(), cwd.into());
        let request = proto::CreateContextRequest { sandbox_id, name, language, cwd };
        required(call!(self.connection, Idempotent, code.create_context(request)).await?.context)
    }

    pub async fn contexts(&self) -> Result<Vec<proto::Context>> {
        let request = proto::ListContextsRequest { sandbox_id: self.id().into() };
        Ok(call!(self.connection, Idempotent, code.list_contexts(request)).await?.contexts)
    }

    /// Drops its state, and ends the cell that it is running.
    pub async fn restart_context(&self, name: &str) -> Result<proto::Context> {
        let request = proto::RestartContextRequest { sandbox_id: self.id().into(), name: name.into() };
        required(call!(self.connection, Idempotent, code.restart_context(request)).await?.context)
    }

    pub async fn delete_context(&self, name: &str) -> Result<()> {
        let request = proto::DeleteContextRequest { sandbox_id: self.id().into(), name: name.into() };
        self.connection.delete(|raw| async move { raw.code().delete_context(request).await }).await
    }
}
