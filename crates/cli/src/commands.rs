//! `sandtree commands`: what runs in a sandbox, whoever started it.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use sandtree_client::{Client, OutputOptions, proto};

use crate::{
    args,
    exec::{self, OnLeave, Session},
    json, print,
    signals::StopSignals,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a sandbox's commands since its last rollback
    Ls {
        id: String,
        /// Leave out those that have ended
        #[arg(long)]
        running: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Wait for a command to end, and exit as `exec` would
    Wait(Target),
    /// Print a command's output so far
    Output {
        #[command(flatten)]
        target: Target,
        /// Keep printing until it ends
        #[arg(short, long)]
        follow: bool,
        /// Start at this byte of its standard output
        #[arg(long, value_name = "BYTES", default_value_t = 0)]
        stdout_offset: u64,
        /// Start at this byte of its standard error
        #[arg(long, value_name = "BYTES", default_value_t = 0)]
        stderr_offset: u64,
    },
    /// Join a command's input and output from now on; leaving doesn't end it
    Attach(Target),
    /// Send a signal to a command's process group
    Signal {
        #[command(flatten)]
        target: Target,
        /// A name, such as TERM, or a number
        #[arg(value_parser = args::signal)]
        signal: i32,
    },
    /// End a command or a service, with all its children
    Kill(Target),
}

#[derive(clap::Args)]
pub struct Target {
    id: String,
    /// A command's id, or a service's name
    command: String,
}

impl Target {
    async fn find(&self, client: &Client) -> Result<sandtree_client::Command> {
        Ok(client.sandbox(&self.id).command(&self.command).await?)
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ls { id, running, json } => {
            let sandbox = client.sandbox(id);
            list(&if running { sandbox.running_commands().await? } else { sandbox.commands().await? }, json)?;
        }
        Command::Wait(target) => {
            return Ok(exec::exit_code(&target.find(client).await?.wait().await.map_err(exec::explain)?));
        }
        Command::Output { target, follow, stdout_offset, stderr_offset } => {
            let options = OutputOptions::default().offsets(stdout_offset, stderr_offset);
            let options = if follow { options } else { options.no_wait() };
            let printed = exec::print_output(target.find(client).await?.output(options)).await?;
            // Or a file that the output was sent to would pass for whole.
            ensure!(!printed.stdout_lost_middle, "bytes are missing from the middle of the command's output");
        }
        Command::Attach(target) => return attach(target.find(client).await?).await,
        Command::Signal { target, signal } => target.find(client).await?.signal(signal).await?,
        Command::Kill(target) => drop(target.find(client).await?.kill().await?),
    }
    Ok(ExitCode::SUCCESS)
}

async fn attach(command: sandtree_client::Command) -> Result<ExitCode> {
    let info = command.info().await?;
    let spec = info.spec.context("the daemon didn't describe the command")?;
    let events = command.output(OutputOptions::default().offsets(info.stdout_bytes, info.stderr_bytes).lossless());
    let terminal = spec.terminal.is_some();
    let session = Session { command, input: terminal || spec.open_stdin, terminal, on_leave: OnLeave::Detach };
    session.run(events, StopSignals::catch()?).await
}

fn list(commands: &[proto::Command], as_json: bool) -> Result<()> {
    const LONGEST_SHOWN: usize = 100;
    let heads = ["ID", "STATE", "CODE", "PID", "SERVICE", "RESTARTS", "AGE", "COMMAND"];
    print::listing(commands, as_json, heads, |command| {
        let spec = command.spec.clone().unwrap_or_default();
        let argv = print::cut(&spec.argv.join(" "), LONGEST_SHOWN);
        [
            command.r#ref.clone().unwrap_or_default().command_id,
            json::command_state(command),
            command.result.map(|result| result.exit_code.to_string()).unwrap_or_default(),
            command.pid.to_string(),
            spec.service,
            command.restarts.to_string(),
            print::age(command.start_time),
            argv,
        ]
    })
}
