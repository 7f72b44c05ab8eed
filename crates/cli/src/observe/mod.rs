//! `sandtree audit`, `events`, `top` and `usage`.

mod audit;
mod events;
mod top;
mod usage;

use std::process::ExitCode;

use anyhow::Result;
use sandtree_client::Client;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the log of calls, commands, file transfers and outside connections
    Audit(audit::Args),
    /// Print what happens to sandboxes and snapshots, until Ctrl-C
    Events(events::Args),
    /// Show what each sandbox uses
    Top(top::Args),
    /// Show what a tenant holds and has used
    Usage(usage::Args),
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Audit(args) => audit::run(client, args).await,
        Command::Events(args) => events::run(client, args).await,
        Command::Top(args) => top::run(client, args).await,
        Command::Usage(args) => usage::run(client, args).await,
    }?;
    Ok(ExitCode::SUCCESS)
}
