//! Calls on one sandbox.

use std::{fmt, pin::pin, time::Duration};

use bytes::Bytes;

use crate::{
    Command, CommandOptions, Error, ErrorReason, Events, Files, ForkOptions, Result, RunResult, SnapshotOptions,
    Stream, UpdateOptions,
    connection::{Connection, call, list, request_id},
    error::required,
    options::wire_duration,
    proto::{self, MAX_CHUNK_BYTES, run_command_response},
};

/// A handle to a sandbox. Dropping it leaves the sandbox running.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) connection: Connection,
    id: String,
}

impl Sandbox {
    pub(crate) fn new(connection: Connection, id: String) -> Self {
        Self { connection, id }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub async fn info(&self) -> Result<proto::Sandbox> {
        let request = proto::GetSandboxRequest { sandbox_id: self.id.clone() };
        required(call!(self.connection, Idempotent, sandboxes.get_sandbox(request)).await?.sandbox)
    }

    /// Its files, as its default user.
    pub fn files(&self) -> Files {
        Files::new(self.connection.clone(), proto::FileRef { sandbox_id: self.id.clone(), ..Default::default() })
    }

    /// Runs a command to its end and collects its output. A non-zero exit code, or a time-out that `options` sets,
    /// is no error. Reaching the sandbox's default time-out is [`Error::TimedOut`], and standard output that is not
    /// whole is [`Error::OutputCut`].
    pub async fn run(&self, options: CommandOptions) -> Result<RunResult> {
        let (chose_timeout, allow_cut) = (options.spec.timeout.is_some(), options.allow_cut);
        let ran = self.feed_and_collect(options).await?;
        if ran.timed_out() && !chose_timeout {
            Err(Error::TimedOut)
        } else if ran.stdout.dropped_bytes > 0 && !allow_cut {
            Err(Error::OutputCut { exit_code: ran.exit_code(), dropped_bytes: ran.stdout.dropped_bytes })
        } else {
            Ok(ran)
        }
    }

    async fn feed_and_collect(&self, mut options: CommandOptions) -> Result<RunResult> {
        let rest = options.stdin.split_off(options.stdin.len().min(MAX_CHUNK_BYTES));
        // The caller gets no handle to close the input with.
        options.spec.open_stdin = !rest.is_empty();
        let (command, events) = self.stream(options).await?;
        let feed = async {
            if !rest.is_empty() {
                command.write_input(rest).await?;
                command.close_input().await?;
            }
            Ok::<_, Error>(())
        };
        let mut collect = pin!(events.collect());
        tokio::select! {
            result = &mut collect => result,
            fed = feed => match fed {
                Err(error) if error.reason() != ErrorReason::InputClosed => Err(error),
                _ => collect.await,
            },
        }
    }

    /// Starts a command and reads its output from the first byte, in one call.
    pub async fn stream(&self, options: CommandOptions) -> Result<(Command, Events)> {
        let lossless = options.lossless;
        let proto::StartCommandRequest { request_id, sandbox_id, spec, stdin } = self.start_request(options)?;
        let stdin_bytes = stdin.len() as u64;
        let request = proto::RunCommandRequest { request_id, sandbox_id, spec, stdin, lossless };
        let attempt = || async {
            let response = self.connection.raw().commands().run_command(request.clone()).await;
            let mut messages = self.connection.check(response)?.into_inner();
            match self.connection.check(messages.message().await)?.and_then(|message| message.event) {
                Some(run_command_response::Event::Started(started)) => Ok((started, messages)),
                _ => Err(Error::Protocol("it didn't say that the command had started".into())),
            }
        };
        let (started, messages) = self.connection.retrying(attempt).await?;
        let command = Command::new(self.connection.clone(), required(started.r#ref)?, Some(stdin_bytes));
        let events = Events::of_run(self.connection.clone(), command.reference().clone(), lossless, messages);
        Ok((command, events))
    }

    /// Starts a command, and answers once its program runs.
    pub async fn start(&self, options: CommandOptions) -> Result<Command> {
        let request = self.start_request(options)?;
        let stdin_bytes = request.stdin.len() as u64;
        let started = required(call!(self.connection, Idempotent, commands.start_command(request)).await?.command)?;
        Ok(Command::new(self.connection.clone(), required(started.r#ref)?, Some(stdin_bytes)))
    }

    fn start_request(&self, options: CommandOptions) -> Result<proto::StartCommandRequest> {
        if options.stdin.len() > MAX_CHUNK_BYTES {
            return Err(Error::Invalid("a command starts with at most 1 MiB of input; use `write_input`".into()));
        }
        Ok(proto::StartCommandRequest {
            request_id: if options.request_id.is_empty() { request_id() } else { options.request_id },
            sandbox_id: self.id.clone(),
            spec: Some(options.spec),
            stdin: options.stdin,
        })
    }

    /// Finds a command of the current epoch by its id or its service's name. The handle stays with that epoch.
    pub async fn command(&self, id: &str) -> Result<Command> {
        let found = self.command_in_epoch(0, id).info().await?;
        Ok(Command::new(self.connection.clone(), required(found.r#ref)?, None))
    }

    /// A handle from an epoch and id that were kept. Makes no call.
    pub fn command_in_epoch(&self, epoch: u64, id: &str) -> Command {
        let reference = proto::CommandRef { sandbox_id: self.id.clone(), epoch, command_id: id.into() };
        Command::new(self.connection.clone(), reference, None)
    }

    /// The commands of the current epoch, running and ended.
    pub async fn commands(&self) -> Result<Vec<proto::Command>> {
        self.list_commands(false).await
    }

    pub async fn running_commands(&self) -> Result<Vec<proto::Command>> {
        self.list_commands(true).await
    }

    async fn list_commands(&self, running_only: bool) -> Result<Vec<proto::Command>> {
        let request = proto::ListCommandsRequest { sandbox_id: self.id.clone(), running_only, ..Default::default() };
        list!(self.connection, commands.list_commands(request).commands)
    }

    /// Answers once the snapshot is durable.
    pub async fn snapshot(&self, options: SnapshotOptions) -> Result<proto::Snapshot> {
        let mut request = proto::CreateSnapshotRequest { sandbox_id: self.id.clone(), ..options.0 };
        if request.request_id.is_empty() {
            request.request_id = request_id();
        }
        required(call!(self.connection, Idempotent, snapshots.create_snapshot(request)).await?.snapshot)
    }

    /// Takes a snapshot, and has the daemon compare it with all of the VM's memory.
    pub async fn verify_snapshot(&self) -> Result<proto::VerifySnapshotResponse> {
        let request = proto::VerifySnapshotRequest { sandbox_id: self.id.clone() };
        call!(self.connection, NotIdempotent, daemon.verify_snapshot(request)).await
    }

    /// Starts the lifetime again, with a new length if one is given. It wakes nothing.
    pub async fn renew(&self, lifetime: Option<Duration>) -> Result<proto::Sandbox> {
        let request =
            proto::RenewSandboxRequest { sandbox_id: self.id.clone(), lifetime: lifetime.and_then(wire_duration) };
        required(call!(self.connection, Idempotent, sandboxes.renew_sandbox(request)).await?.sandbox)
    }

    /// Replaces the whole lifecycle, and starts the lifetime again.
    pub async fn set_lifecycle(&self, lifecycle: proto::Lifecycle) -> Result<proto::Sandbox> {
        self.update(UpdateOptions::default().lifecycle(lifecycle)).await
    }

    pub async fn set_checkpoints(&self, policy: proto::CheckpointPolicy) -> Result<proto::Sandbox> {
        self.update(UpdateOptions::default().checkpoints(policy)).await
    }

    /// Replaces the whole network policy, its secrets too, at once. No rollback brings the old one back.
    pub async fn set_network(&self, policy: impl Into<proto::NetworkPolicy>) -> Result<proto::Sandbox> {
        self.update(UpdateOptions::default().network(policy)).await
    }

    /// Replaces the policies that are given: all of them, or after an error none.
    pub async fn update(&self, options: UpdateOptions) -> Result<proto::Sandbox> {
        let request = proto::UpdateSandboxRequest { sandbox_id: self.id.clone(), ..options.0 };
        required(call!(self.connection, Idempotent, sandboxes.update_sandbox(request)).await?.sandbox)
    }

    /// Makes `count` copies of the sandbox as it is now: all of them, or none.
    pub async fn fork(&self, count: u32) -> Result<Vec<Sandbox>> {
        self.fork_with(count, ForkOptions::default()).await
    }

    pub async fn fork_with(&self, count: u32, options: ForkOptions) -> Result<Vec<Sandbox>> {
        // On the wire, 0 means 1.
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut request = proto::ForkSandboxRequest { sandbox_id: self.id.clone(), count, ..options.0 };
        if request.request_id.is_empty() {
            request.request_id = request_id();
        }
        let response = call!(self.connection, Idempotent, sandboxes.fork_sandbox(request)).await?;
        Ok(response.sandboxes.into_iter().map(|child| Self::new(self.connection.clone(), child.id)).collect())
    }

    pub async fn pause(&self) -> Result<proto::Sandbox> {
        let request = proto::PauseSandboxRequest { sandbox_id: self.id.clone() };
        required(call!(self.connection, Idempotent, sandboxes.pause_sandbox(request)).await?.sandbox)
    }

    pub async fn resume(&self) -> Result<proto::Sandbox> {
        let request = proto::ResumeSandboxRequest { sandbox_id: self.id.clone() };
        required(call!(self.connection, Idempotent, sandboxes.resume_sandbox(request)).await?.sandbox)
    }

    /// The guest's console and the changes of state so far. The guest chose these bytes.
    pub async fn logs(&self) -> Result<Stream<Bytes>> {
        self.read_log(false).await
    }

    /// As [`logs`](Self::logs), but goes on until the sandbox is deleted or the connection breaks.
    pub async fn follow_logs(&self) -> Result<Stream<Bytes>> {
        self.read_log(true).await
    }

    async fn read_log(&self, follow: bool) -> Result<Stream<Bytes>> {
        let request = proto::ReadSandboxLogRequest { sandbox_id: self.id.clone(), follow };
        let messages = call!(self.connection, Idempotent, sandboxes.read_sandbox_log(request)).await?;
        Ok(self.connection.stream(messages, |message| message.data))
    }

    /// Ends the sandbox. Its snapshots stay.
    pub async fn delete(&self) -> Result<()> {
        let request = proto::DeleteSandboxRequest { sandbox_id: self.id.clone() };
        self.connection.delete(|raw| async move { raw.sandboxes().delete_sandbox(request).await }).await
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.id).finish()
    }
}
