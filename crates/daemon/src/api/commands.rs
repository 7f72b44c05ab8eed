//! CommandService.

use bytes::Bytes;
use sandtree_common::{Error, Result, bail, ensure, limits};
use sandtree_guest_client::commands::{Cause, CommandId, CommandSpec, Event, Follow, Reader, Terminal};
use sandtree_node::{CommandHandle, RequestContext, SandboxHandle, model::Defaults};
use sandtree_proto::v1::{self, read_output_response, run_command_response};
use sandtree_store::Name;

use super::{Call, handler::Replies, paging, wire};

fn terminal(size: v1::TerminalSize) -> Result<Terminal> {
    let side = |cells| u16::try_from(cells).ok().filter(|&cells| cells > 0);
    let terminal = side(size.rows).zip(side(size.columns)).map(|(rows, columns)| Terminal { rows, columns });
    terminal.ok_or_else(|| Error::invalid(format!("a terminal has 1 to {} rows and columns", u16::MAX)))
}

fn spec(given: v1::CommandSpec, defaults: &Defaults) -> Result<CommandSpec> {
    ensure!(given.argv.first().is_some_and(|it| !it.is_empty()), InvalidArgument, "the command names no program");
    given.argv.iter().try_for_each(|argument| limits::check_text("an argument", argument, limits::ARGUMENT_BYTES))?;
    limits::check_env(&given.env, limits::COMMAND_TEXT_BYTES)?;
    let service = Some(given.service).filter(|name| !name.is_empty());
    if let Some(name) = &service {
        name.parse::<Name>().map_err(|error| Error::from(error).context("the service's name"))?;
        if name.starts_with(CommandId::PREFIX) {
            bail!(InvalidArgument, "a service's name can't start with {}", CommandId::PREFIX);
        }
    }
    let terminal = given.terminal.map(terminal).transpose()?;
    let background = given.background || service.is_some();
    let timeout = match given.timeout {
        Some(timeout) => wire::duration("the time-out", timeout)?,
        None => defaults.timeout.filter(|_| !background && terminal.is_none()),
    };
    let spec = CommandSpec {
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

pub fn reference(CommandHandle { sandbox, command }: &CommandHandle) -> v1::CommandRef {
    v1::CommandRef { sandbox_id: sandbox.id().to_string(), epoch: command.epoch, command_id: command.id.to_string() }
}

fn encode(handle: &CommandHandle) -> v1::Command {
    let (command, progress, spec) = (&handle.command, handle.command.progress(), handle.spec());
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
        r#ref: Some(reference(handle)),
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

fn output(handle: CommandHandle, reader: Reader) -> Replies<read_output_response::Event> {
    Replies::unfold((handle, reader), |(handle, mut reader)| async move {
        let event = reader.next().await?.map(|event| match event {
            Event::Output { is_stderr, offset, data, dropped_bytes } => {
                let stream = if is_stderr { v1::OutputStream::Stderr } else { v1::OutputStream::Stdout };
                read_output_response::Event::Output(v1::Output { stream: stream.into(), offset, data, dropped_bytes })
            }
            Event::Ended => read_output_response::Event::Ended(encode(&handle)),
        });
        Ok(event.map(|event| (event, (handle, reader))))
    })
}

fn follow(lossless: bool) -> Follow {
    if lossless { Follow::Lossless } else { Follow::Yes }
}

pub async fn start(
    context: &RequestContext,
    (request_id, sandbox): (&str, SandboxHandle),
    given: Option<v1::CommandSpec>,
    stdin: Bytes,
    follow: Follow,
) -> Result<(CommandHandle, Reader)> {
    wire::check_chunk(&stdin)?;
    let spec = spec(given.unwrap_or_default(), &sandbox.defaults())?;
    context.start_command(request_id, sandbox, spec, stdin, follow).await
}

fn find(context: &RequestContext, named: Option<v1::CommandRef>) -> Result<CommandHandle> {
    let named = named.ok_or_else(|| Error::invalid("the request names no command"))?;
    context.command(&named.sandbox_id, named.epoch, &named.command_id)
}

pub async fn run(call: Call, request: v1::RunCommandRequest) -> Result<Replies<v1::RunCommandResponse>> {
    let place = (&*request.request_id, call.context.using(&request.sandbox_id)?);
    let (handle, reader) = start(&call.context, place, request.spec, request.stdin, follow(request.lossless)).await?;
    let started = run_command_response::Event::Started(encode(&handle));
    let rest = output(handle, reader).map(|event| match event {
        read_output_response::Event::Output(output) => run_command_response::Event::Output(output),
        read_output_response::Event::Ended(command) => run_command_response::Event::Ended(command),
    });
    Ok(rest.starting_with(started).map(|event| v1::RunCommandResponse { event: Some(event) }))
}

pub async fn start_command(call: Call, request: v1::StartCommandRequest) -> Result<v1::StartCommandResponse> {
    let place = (&*request.request_id, call.context.using(&request.sandbox_id)?);
    let (handle, _) = start(&call.context, place, request.spec, request.stdin, Follow::No).await?;
    Ok(v1::StartCommandResponse { command: Some(encode(&handle)) })
}

pub async fn get(call: Call, request: v1::GetCommandRequest) -> Result<v1::GetCommandResponse> {
    // Clients write at the offset that this returns.
    let handle = find(&call.context, request.command)?.with_input_offset().await?;
    Ok(v1::GetCommandResponse { command: Some(encode(&handle)) })
}

pub async fn list(call: Call, request: v1::ListCommandsRequest) -> Result<v1::ListCommandsResponse> {
    let (all, after) = (call.context.commands(&request.sandbox_id)?, paging::after(&request.page_token)?.unwrap_or(0));
    let wanted = all.filter(|it| it.command.number > after && !(request.running_only && it.command.has_ended()));
    let (commands, next_page_token) =
        paging::page(wanted.map(|it| (it.command.number, encode(&it))), request.page_size);
    Ok(v1::ListCommandsResponse { commands, next_page_token })
}

pub async fn wait(call: Call, request: v1::WaitCommandRequest) -> Result<v1::WaitCommandResponse> {
    let handle = find(&call.context, request.command)?.live().await?;
    handle.command.wait().await.map(|()| v1::WaitCommandResponse { command: Some(encode(&handle)) })
}

pub async fn read_output(call: Call, request: v1::ReadOutputRequest) -> Result<Replies<v1::ReadOutputResponse>> {
    let found = find(&call.context, request.command)?;
    let (handle, follow) =
        if request.no_wait { (found, Follow::No) } else { (found.live().await?, follow(request.lossless)) };
    let reader = handle.read([request.stdout_offset, request.stderr_offset], follow)?;
    Ok(output(handle, reader).map(|event| v1::ReadOutputResponse { event: Some(event) }))
}

pub async fn write_input(call: Call, request: v1::WriteInputRequest) -> Result<v1::WriteInputResponse> {
    wire::check_chunk(&request.data)?;
    let CommandHandle { sandbox, command } = find(&call.context, request.command)?.live().await?;
    let next_offset = sandbox.awake(command.write(request.offset, request.data, request.close)).await?;
    Ok(v1::WriteInputResponse { next_offset })
}

pub async fn signal(call: Call, request: v1::SignalCommandRequest) -> Result<v1::SignalCommandResponse> {
    ensure!((1..=64).contains(&request.signal), InvalidArgument, "{} is no signal: choose 1 to 64", request.signal);
    let CommandHandle { sandbox, command } = find(&call.context, request.command)?.live().await?;
    call.context.audit.detail(format!("signal {}", request.signal));
    sandbox.awake(command.signal(request.signal)).await.map(|()| v1::SignalCommandResponse {})
}

pub async fn kill(call: Call, request: v1::KillCommandRequest) -> Result<v1::KillCommandResponse> {
    let handle = find(&call.context, request.command)?.live().await?;
    handle.sandbox.awake(handle.command.kill()).await?;
    Ok(v1::KillCommandResponse { command: Some(encode(&handle)) })
}

pub async fn resize_terminal(call: Call, request: v1::ResizeTerminalRequest) -> Result<v1::ResizeTerminalResponse> {
    let size = terminal(request.size.unwrap_or_default())?;
    let CommandHandle { sandbox, command } = find(&call.context, request.command)?.live().await?;
    sandbox.awake(command.resize(size)).await.map(|()| v1::ResizeTerminalResponse {})
}
