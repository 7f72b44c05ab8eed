//! `sandtree exec`.

mod input;
mod session;
mod terminal;

use std::{env, pin::pin, process::ExitCode, time::Duration};

use anyhow::Result;
use sandtree_client::{Client, CommandOptions};
pub use session::{OnLeave, Session, exit_code, explain, print_output};
pub use terminal::{TerminalMode, size as terminal_size};

use crate::{
    args, print,
    signals::{self, StopSignals},
};

#[derive(clap::Args)]
#[command(after_help = "Exits with the command's code, 128 + a signal, 124 on a time-out, 125 for Sandtree's own \
                        failures,\n126 for a program that can't run, or 127 for one that is missing.")]
pub struct Args {
    id: String,
    /// Send standard input to the command
    #[arg(short, long)]
    interactive: bool,
    /// Run it on a terminal
    #[arg(short, long)]
    tty: bool,
    /// Run it in the background, and print its id
    #[arg(short, long)]
    detach: bool,
    /// Run it in the background under this name, and restart it whenever it dies
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    service: Option<String>,
    /// End it and all its children after this long; 0 is never
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = args::seconds)]
    timeout: Duration,
    /// NAME, UID, NAME:GROUP or UID:GID [default: the template's]
    #[arg(short, long, value_name = "U")]
    user: Option<String>,
    /// The folder to run it in [default: the template's]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "K=V", value_parser = args::pair)]
    env: Vec<(String, String)>,
    /// The program and its arguments, run with no shell
    #[arg(required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

impl Args {
    fn options(&self) -> CommandOptions {
        let mut options = CommandOptions::new(&self.argv)
            .timeout(self.timeout)
            .user(self.user.clone().unwrap_or_default())
            .cwd(self.cwd.clone().unwrap_or_default());
        if self.interactive {
            options = options.open_stdin();
        }
        if self.tty {
            let (rows, columns) = terminal::size();
            options = options.terminal(rows, columns);
            if let Some(term) = env::var("TERM").ok().filter(|term| !term.is_empty()) {
                options = options.env("TERM", terminal::portable_name(&term));
            }
        }
        options = self.service.iter().fold(options, CommandOptions::service);
        self.env.iter().fold(options, |options, (name, value)| options.env(name, value))
    }
}

pub async fn run(client: &Client, args: Args) -> Result<ExitCode> {
    let (sandbox, options) = (client.sandbox(&args.id), args.options());
    if args.detach || args.service.is_some() {
        print::line(sandbox.start(options.background()).await?.id())?;
        return Ok(ExitCode::SUCCESS);
    }
    // Caught before the start, or an early Ctrl-C would leave a command running that nobody knows of.
    let mut stops = StopSignals::catch()?;
    let mut start = pin!(sandbox.stream(options.lossless()));
    let (command, events) = tokio::select! {
        started = &mut start => started.map_err(explain)?,
        signal = stops.next() => {
            let end = async { start.await.map(|(command, _)| command)?.kill().await.map(drop) };
            session::end_command(end, &mut stops).await;
            return Ok(signals::exit_code(signal));
        }
    };
    let session = Session { command, input: args.interactive, terminal: args.tty, on_leave: OnLeave::KillCommand };
    session.run(events, stops).await
}
