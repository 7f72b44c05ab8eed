//! envd's processes, which are commands that are known by their process ids.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::Response,
};
use base64::prelude::*;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use sandtree_client::{
    Command, CommandOptions, Event, Events, OutputOptions, Sandbox,
    proto::{self, EndReason},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Shared, Target,
    connect::{self, Messages, streaming, unary},
    files::resolve,
    grants,
    login::{self, Login},
};
use crate::{
    caller::header,
    failure::{Failure, Result},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Program,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u32,
    cols: u32,
}

/// Any call target a process that is running.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ProcessRequest {
    process: Selector,
    pty: Terminal,
    input: Input,
    signal: Value,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(default, alias = "pty")]
    stdin: String,
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<ProcessRequest>,
    data: Option<ProcessRequest>,
}

pub async fn call(
    State(api): Shared,
    Extension(sandbox): Target,
    Path(method): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (mut messages, keep_alive) = (Messages::new(&headers, body)?, Some(json!({"event": {"keepalive": {}}})));
    let client = api
        .daemon
        .with_token(grants::secret(header(&headers, super::ACCESS_TOKEN).unwrap_or_default(), sandbox.id())?)?;
    match &method[..] {
        "Start" => {
            return streaming(async { start(&sandbox, &headers, messages.first().await?).await }.await, keep_alive);
        }
        "Connect" => return streaming(async { attach(&sandbox, messages.first().await?).await }.await, keep_alive),
        "List" => {
            return unary(
                json!({"processes": sandbox.running_commands().await?.iter().filter_map(shown).collect::<Vec<_>>()}),
            );
        }
        "StreamInput" => {
            let fed = async {
                let command = find(&sandbox, &messages.first::<InputEvent>().await?.start.unwrap_or_default()).await?.0;
                while let Some(InputEvent { data, .. }) = messages.next().await? {
                    feed(&client, &command, data.unwrap_or_default().input).await?;
                }
                Ok(stream::iter([Ok(json!({}))]))
            };
            return streaming(fed.await, None);
        }
        "SendInput" | "CloseStdin" | "Update" | "SendSignal" => {}
        _ => return Err(Failure::unsupported(format_args!("envd's method {method}"))),
    }
    let target: ProcessRequest = messages.whole().await?;
    let command = find(&sandbox, &target).await?.0;
    match &method[..] {
        "SendInput" => feed(&client, &command, target.input).await?,
        "CloseStdin" => command.close_input().await?,
        "Update" => command.resize(target.pty.size.rows, target.pty.size.cols).await?,
        _ if target.signal == "SIGNAL_SIGKILL" || target.signal == 9 => drop(command.kill().await?),
        _ if target.signal == "SIGNAL_SIGTERM" || target.signal == 15 => command.signal(15).await?,
        _ => return Err(Failure::invalid("the signals are SIGTERM and SIGKILL")),
    }
    unary(json!({}))
}

/// The interpreter's commands are left out, so that killing all that is listed spares the contexts.
fn shown(command: &proto::Command) -> Option<Value> {
    let spec = command.spec.as_ref()?;
    let (program, arguments) = spec.argv.split_first().filter(|(program, _)| !program.ends_with("sandtree-code"))?;
    let arguments: Vec<_> = arguments.iter().map(|argument| login::as_given(argument)).collect();
    let env: BTreeMap<_, _> = spec.env.iter().filter(|(name, value)| !login::is_added(name, value)).collect();
    Some(json!({"pid": command.pid, "config": {"cmd": program, "args": arguments, "envs": env, "cwd": spec.cwd}}))
}

async fn find(sandbox: &Sandbox, target: &ProcessRequest) -> Result<(Command, proto::Command)> {
    let pid = target.process.pid.ok_or_else(|| Failure::unsupported("choosing a process by anything but its pid"))?;
    let found = sandbox.running_commands().await?.into_iter().find(|command| command.pid == pid);
    let found = found.ok_or_else(|| Failure::not_found(format!("no command with the pid {pid} is running")))?;
    Ok((sandbox.command(found.r#ref.as_ref().map_or("", |it| &it.command_id)).await?, found))
}

/// With no offset, since several requests may write at once.
async fn feed(client: &sandtree_client::Client, command: &Command, input: Input) -> Result<()> {
    let mut rest = Bytes::from(BASE64_STANDARD.decode(input.stdin).map_err(Failure::invalid)?);
    while !rest.is_empty() {
        let data = rest.split_to(rest.len().min(proto::MAX_CHUNK_BYTES));
        let request =
            proto::WriteInputRequest { command: Some(command.reference().clone()), data, ..Default::default() };
        client
            .raw()
            .commands()
            .write_input(request)
            .await
            .map_err(|status| sandtree_client::Error::Daemon(status.into()))?;
    }
    Ok(())
}

async fn start(
    sandbox: &Sandbox,
    headers: &HeaderMap,
    start: Start,
) -> Result<impl Stream<Item = Result<Value>> + use<>> {
    let (Program { cmd, mut args, mut envs, cwd }, user) = (start.process, connect::user(headers));
    if let Some(login) = Login::of(&cmd, &args) {
        let path = match envs.get("PATH") {
            Some(own) => Some(own.clone()),
            None => sandbox.info().await?.defaults.unwrap_or_default().env.remove("PATH"),
        };
        path.inspect(|path| login.keep_path(path, &mut args, &mut envs));
    }
    // As in envd, the call's deadline is the process's.
    let timeout = header(headers, "connect-timeout-ms").map_or(Ok(0), str::parse).map_err(Failure::invalid)?;
    let options = CommandOptions::new([cmd].into_iter().chain(args)).cwd(resolve(&cwd, &user)).user(user);
    let options = envs.into_iter().fold(options, |options, (name, value)| options.env(name, value));
    let options = options.timeout(Duration::from_millis(timeout)).lossless();
    let options = match (&start.pty, start.stdin) {
        (Some(Terminal { size }), _) => options.terminal(size.rows, size.cols),
        (None, Some(false)) => options,
        (None, _) => options.open_stdin(),
    };
    let (command, output) = sandbox.stream(options).await?;
    Ok(events(command.info().await?, output))
}

async fn attach(sandbox: &Sandbox, target: ProcessRequest) -> Result<impl Stream<Item = Result<Value>> + use<>> {
    let (command, info) = find(sandbox, &target).await?;
    let output = command.output(OutputOptions::default().offsets(info.stdout_bytes, info.stderr_bytes).lossless());
    Ok(events(info, output))
}

fn events(command: proto::Command, output: Events) -> impl Stream<Item = Result<Value>> {
    let stdout = if command.spec.is_some_and(|spec| spec.terminal.is_some()) { "pty" } else { "stdout" };
    let data = |stream: &str, output: proto::Output| json!({"data": {stream: BASE64_STANDARD.encode(output.data)}});
    let rest = output.map(move |event| match event? {
        Event::Stdout(output) => Ok(data(stdout, output)),
        Event::Stderr(output) => Ok(data("stderr", output)),
        Event::Ended(ended) => end(ended.result.unwrap_or_default()),
        _ => Ok(json!({"keepalive": {}})),
    });
    stream::iter([Ok(json!({"start": {"pid": command.pid}}))])
        .chain(rest)
        .map(|event| event.map(|event| json!({ "event": event })))
}

fn end(result: proto::CommandResult) -> Result<Value> {
    if result.reason() == EndReason::TimedOut {
        return Err(Failure::new(StatusCode::GATEWAY_TIMEOUT, "the command was killed at its time-out"));
    }
    let exited = result.signal == 0;
    let status =
        if exited { format!("exit status {}", result.exit_code) } else { format!("signal: {}", result.signal) };
    let error = (result.exit_code != 0).then_some(&status);
    Ok(
        json!({"end": {"exitCode": if exited { result.exit_code } else { -1 }, "exited": exited, "status": status, "error": error}}),
    )
}
