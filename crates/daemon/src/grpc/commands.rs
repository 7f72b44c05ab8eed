//! CommandService.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandtree_proto::v1::{self, command_service_server::CommandService, read_output_response, run_command_response};
use sandtree_store::{Name, SandboxId};
use tonic::{Request, Response};

use super::{Api, Call, Replies, Reply, paging, replies, wire};
use crate::{
    access::Role,
    commands::{Cause, Command, CommandId, Event, Follow, Reader, Spec, Terminal},
    error::{Error, Reason, Result},
    limits,
    model::{CheckpointMode, Defaults, SnapshotKind},
    sandbox::{InUse, Order, Sandbox, SnapshotWish},
};

fn terminal(size: v1::TerminalSize) -> Result<Terminal> {
    let side = |cells| u16::try_from(cells).ok().filter(|&cells| cells > 0);
    let terminal = side(size.rows).zip(side(size.columns)).map(|(rows, columns)| Terminal { rows, columns });
    terminal.ok_or_else(|| Error::invalid(format!("a terminal has 1 to {} rows and columns", u16::MAX)))
}

fn spec(given: v1::CommandSpec, defaults: &Defaults) -> Result<Spec> {
    if given.argv.first().is_none_or(String::is_empty) {
        return Err(Error::invalid("the command names no program"));
    }
    given.argv.iter().try_for_each(|argument| limits::check_text("an argument", argument, limits::ARGUMENT_BYTES))?;
    limits::check_env(&given.env, limits::COMMAND_TEXT_BYTES)?;
    let service = Some(given.service).filter(|name| !name.is_empty());
    if let Some(name) = &service {
        name.parse::<Name>().map_err(|error| Error::from(error).context("the service's name"))?;
        if name.starts_with(CommandId::PREFIX) {
            return Err(Error::invalid(format!("a service's name can't start with {}", CommandId::PREFIX)));
        }
    }
    let terminal = given.terminal.map(terminal).transpose()?;
    let background = given.background || service.is_some();
    let timeout = match given.timeout {
        Some(timeout) => wire::duration("the time-out", timeout)?,
        None => defaults.timeout.filter(|_| !background && terminal.is_none()),
    };
    let spec = Spec {
        argv: given.argv,
        env: given.env,
        cwd: defaults.resolve(&given.cwd)?,
        user: defaults.user_or(given.user)?,
        timeout,
        background,
        open_stdin: given.open_stdin || terminal.is_some(),
        terminal,
        service,
    };
    limits::check_size("the command, with its environment,", spec.text_bytes(), limits::COMMAND_TEXT_BYTES)?;
    Ok(spec)
}

pub(super) fn reference(sandbox: &SandboxId, command: &Command) -> v1::CommandRef {
    v1::CommandRef { sandbox_id: sandbox.to_string(), epoch: command.epoch, command_id: command.id.to_string() }
}

fn describe(role: Role, sandbox: &SandboxId, command: &Command) -> v1::Command {
    let (progress, mut spec) = (command.progress(), command.spec.clone());
    if role == Role::Viewer {
        spec.redact();
    }
    let result = progress.ending().map(|ending| v1::CommandResult {
        reason: match ending.cause {
            Cause::Exited => v1::EndReason::Exited,
            Cause::TimedOut => v1::EndReason::TimedOut,
            Cause::Killed => v1::EndReason::Killed,
            Cause::OutOfMemory => v1::EndReason::OutOfMemory,
        }
        .into(),
        exit_code: ending.exit_code,
        signal: ending.signal,
        duration: wire::from_duration(ending.duration),
        cpu_time: wire::from_duration(ending.cpu_time),
        peak_memory_bytes: ending.peak_memory_bytes,
    });
    v1::Command {
        r#ref: Some(reference(sandbox, command)),
        spec: Some(v1::CommandSpec {
            argv: spec.argv,
            env: spec.env,
            cwd: spec.cwd,
            user: spec.user,
            timeout: wire::from_duration(spec.timeout.unwrap_or_default()),
            background: spec.background,
            open_stdin: spec.open_stdin,
            terminal: spec.terminal.map(Into::into),
            service: spec.service.unwrap_or_default(),
        }),
        pid: progress.pid,
        start_time: Some(command.started.into()),
        result,
        stdout_bytes: command.logs[0].end(),
        stderr_bytes: command.logs[1].end(),
        stdin_bytes: progress.stdin_bytes,
        restarts: progress.restarts,
    }
}

fn output(role: Role, sandbox: InUse, reader: Reader) -> Replies<read_output_response::Event> {
    replies((sandbox, reader), move |(sandbox, mut reader)| async move {
        let event = reader.next().await?.map(|event| match event {
            Event::Output { is_stderr, offset, data, dropped_bytes } => {
                let stream = if is_stderr { v1::OutputStream::Stderr } else { v1::OutputStream::Stdout };
                read_output_response::Event::Output(v1::Output { stream: stream.into(), offset, data, dropped_bytes })
            }
            Event::Ended => read_output_response::Event::Ended(describe(role, &sandbox.id, &reader.command)),
        });
        Ok(event.map(|event| (event, (sandbox, reader))))
    })
}

fn follow(lossless: bool) -> Follow {
    if lossless { Follow::Lossless } else { Follow::Yes }
}

impl Call {
    /// Returns a reader that was in place before the command could print.
    pub(super) async fn start(
        &self,
        sandbox: &Sandbox,
        request_id: &str,
        given: Option<v1::CommandSpec>,
        stdin: Bytes,
        follow: Follow,
    ) -> Result<Reader> {
        wire::check_chunk(&stdin)?;
        let id = CommandId::for_request(sandbox.id.as_str(), wire::request_id(request_id)?);
        self.note.target(id.to_string());
        let spec = spec(given.unwrap_or_default(), &sandbox.view().meta.profile.defaults)?;
        let mut view = sandbox.woken().await?;
        let is_new = !view.commands.knows(id);
        if view.meta.checkpoints.mode == CheckpointMode::BeforeCommand && is_new {
            view.commands.link.check()?;
            let checkpoint = sandbox.order(Order::Snapshot(SnapshotWish::new(SnapshotKind::Automatic))).await;
            view = checkpoint.map_err(|error| error.context("the checkpoint before the command failed"))?.view;
        }
        let env = view.meta.profile.defaults.env.clone();
        let reader = view
            .commands
            .start(&self.caller.subject, id, spec, env, stdin, |command| Reader::new(command, [0, 0], follow))?;
        let started = sandbox.awake(reader.command.wait_until_started()).await;
        // Or it would run once the guest can. Clients repeat a call that a stopping daemon has refused.
        if is_new && started.as_ref().is_err_and(|error| error.reason != Reason::ShuttingDown) {
            reader.command.call_off();
        }
        started.map(|()| reader)
    }

    fn find(&self, named: Option<v1::CommandRef>) -> Result<(InUse, Arc<Command>)> {
        let named = named.ok_or_else(|| Error::invalid("the request names no command"))?;
        let sandbox = self.using(&named.sandbox_id)?;
        self.note.target(&named.command_id);
        let commands = sandbox.view().commands;
        if named.epoch != 0 && named.epoch != commands.epoch {
            let reason = if named.epoch < commands.epoch { Reason::EpochEnded } else { Reason::CommandNotFound };
            return Err(Error::new(
                reason,
                format!("sandbox {} is in epoch {}, not {}", sandbox.id, commands.epoch, named.epoch),
            ));
        }
        let command = commands.find(&named.command_id)?;
        Ok((sandbox, command))
    }

    /// As [`Self::find`], for a call that needs the command's guest unless it has ended.
    async fn find_live(&self, named: Option<v1::CommandRef>) -> Result<(InUse, Arc<Command>)> {
        let (sandbox, command) = self.find(named)?;
        if !command.has_ended() {
            if sandbox.is_paused() {
                sandbox.woken().await?;
            }
            sandbox.awake(command.wait_until_started()).await?;
        }
        Ok((sandbox, command))
    }
}

#[tonic::async_trait]
impl CommandService for Api {
    type RunCommandStream = Replies<v1::RunCommandResponse>;

    async fn run_command(&self, request: Request<v1::RunCommandRequest>) -> Reply<Self::RunCommandStream> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let reader =
            api.start(&sandbox, &request.request_id, request.spec, request.stdin, follow(request.lossless)).await?;
        let started = run_command_response::Event::Started(describe(api.caller.role, &sandbox.id, &reader.command));
        let rest = output(api.caller.role, sandbox, reader).map_ok(|event| match event {
            read_output_response::Event::Output(output) => run_command_response::Event::Output(output),
            read_output_response::Event::Ended(command) => run_command_response::Event::Ended(command),
        });
        let events = futures::stream::iter([Ok(started)]).chain(rest);
        Ok(Response::new(events.map_ok(|event| v1::RunCommandResponse { event: Some(event) }).boxed()))
    }

    async fn start_command(&self, request: Request<v1::StartCommandRequest>) -> Reply<v1::StartCommandResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let reader = api.start(&sandbox, &request.request_id, request.spec, request.stdin, Follow::No).await?;
        Ok(Response::new(v1::StartCommandResponse {
            command: Some(describe(api.caller.role, &sandbox.id, &reader.command)),
        }))
    }

    async fn get_command(&self, request: Request<v1::GetCommandRequest>) -> Reply<v1::GetCommandResponse> {
        let (api, request) = self.call(request)?;
        let (sandbox, command) = api.find(request.command)?;
        // Clients write at the offset that this returns. After a restart, only the guest knows it.
        if (command.spec.open_stdin || command.spec.terminal.is_some()) && !sandbox.is_paused() {
            sandbox.awake(command.wait_until_started()).await?;
        }
        Ok(Response::new(v1::GetCommandResponse { command: Some(describe(api.caller.role, &sandbox.id, &command)) }))
    }

    async fn list_commands(&self, request: Request<v1::ListCommandsRequest>) -> Reply<v1::ListCommandsResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let after = paging::after(&request.page_token)?.unwrap_or(0);
        let all = sandbox.view().commands.all();
        let wanted =
            all.iter().filter(|command| command.number > after && !(request.running_only && command.has_ended()));
        let items = wanted.map(|command| Ok((command.number, describe(api.caller.role, &sandbox.id, command))));
        let (commands, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListCommandsResponse { commands, next_page_token }))
    }

    async fn wait_command(&self, request: Request<v1::WaitCommandRequest>) -> Reply<v1::WaitCommandResponse> {
        let (api, request) = self.call(request)?;
        let (sandbox, command) = api.find_live(request.command).await?;
        command.wait().await?;
        Ok(Response::new(v1::WaitCommandResponse { command: Some(describe(api.caller.role, &sandbox.id, &command)) }))
    }

    type ReadOutputStream = Replies<v1::ReadOutputResponse>;

    async fn read_output(&self, request: Request<v1::ReadOutputRequest>) -> Reply<Self::ReadOutputStream> {
        let (api, request) = self.call(request)?;
        let (sandbox, command) =
            if request.no_wait { api.find(request.command)? } else { api.find_live(request.command).await? };
        let lossless = request.lossless && api.caller.role != Role::Viewer;
        let follow = if request.no_wait { Follow::No } else { follow(lossless) };
        let events = output(
            api.caller.role,
            sandbox,
            Reader::new(command, [request.stdout_offset, request.stderr_offset], follow)?,
        );
        Ok(Response::new(events.map_ok(|event| v1::ReadOutputResponse { event: Some(event) }).boxed()))
    }

    async fn write_input(&self, request: Request<v1::WriteInputRequest>) -> Reply<v1::WriteInputResponse> {
        let (api, request) = self.call(request)?;
        wire::check_chunk(&request.data)?;
        let (sandbox, command) = api.find_live(request.command).await?;
        let next_offset = sandbox.awake(command.write(request.offset, request.data, request.close)).await?;
        Ok(Response::new(v1::WriteInputResponse { next_offset }))
    }

    async fn signal_command(&self, request: Request<v1::SignalCommandRequest>) -> Reply<v1::SignalCommandResponse> {
        let (api, request) = self.call(request)?;
        if !(1..=64).contains(&request.signal) {
            return Err(Error::invalid(format!("{} is no signal: choose 1 to 64", request.signal)).into());
        }
        let (sandbox, command) = api.find_live(request.command).await?;
        api.note.detail(format!("signal {}", request.signal));
        sandbox.awake(command.signal(request.signal)).await?;
        Ok(Response::new(v1::SignalCommandResponse {}))
    }

    async fn kill_command(&self, request: Request<v1::KillCommandRequest>) -> Reply<v1::KillCommandResponse> {
        let (api, request) = self.call(request)?;
        let (sandbox, command) = api.find_live(request.command).await?;
        sandbox.awake(command.kill()).await?;
        Ok(Response::new(v1::KillCommandResponse { command: Some(describe(api.caller.role, &sandbox.id, &command)) }))
    }

    async fn resize_terminal(&self, request: Request<v1::ResizeTerminalRequest>) -> Reply<v1::ResizeTerminalResponse> {
        let (api, request) = self.call(request)?;
        let size = terminal(request.size.unwrap_or_default())?;
        let (sandbox, command) = api.find_live(request.command).await?;
        sandbox.awake(command.resize(size)).await?;
        Ok(Response::new(v1::ResizeTerminalResponse {}))
    }
}
