//! The `sandtree` command. Results go to standard output, and everything else to standard error.
//!
//! `sandtree_launcher` runs a host. Every module here uses one, and only through `sandtree_client`. The feature `server`
//! holds all that needs a server crate; `make lint-rust` checks that nothing else does.

#[cfg(feature = "server")]
mod agent;
mod args;
#[cfg(feature = "server")]
mod bench;
mod build;
mod code;
mod commands;
mod completions;
mod copy;
mod desktop;
mod diff;
mod disk;
mod exec;
#[cfg(feature = "server")]
mod exports;
mod failure;
mod files;
mod fsck;
mod json;
#[cfg(feature = "server")]
mod mcp;
mod network;
mod observe;
mod policies;
mod ports;
mod print;
mod sandboxes;
mod secrets;
mod signals;
mod snapshots;
mod sync;
mod table;
mod templates;
mod tenants;
mod tokens;
mod tree;

use std::{env, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use sandtree_client::Client;
use tokio::runtime::Builder;

/// Linux machines that an agent can checkpoint, roll back and fork.
#[derive(Parser)]
#[command(name = "sandtree", version)]
#[cfg_attr(not(feature = "server"), allow(clippy::large_enum_variant, reason = "there is only ever one"))]
enum Cli {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Operate(sandtree_launcher::Command),
    #[command(flatten)]
    Use(Command),
    /// Measure this host's speed, beside Firecracker driven directly
    #[cfg(feature = "server")]
    #[command(disable_help_flag = true)]
    Bench(bench::Args),
    /// Print a shell's script for completing commands and flags
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Sandbox(sandboxes::Command),
    /// Run a command in a sandbox
    Exec(exec::Args),
    #[command(flatten)]
    Code(code::Command),
    /// Have a model do a coding task, rolling back its mistakes, and print the patch
    #[cfg(feature = "server")]
    Agent(Box<agent::Args>),
    /// See a desktop's screen, and use its pointer and keyboard
    Desktop(desktop::Args),
    #[cfg(feature = "server")]
    #[command(flatten)]
    Exports(exports::Command),
    /// Serve the Model Context Protocol on standard input and output
    #[cfg(feature = "server")]
    Mcp(mcp::Args),
    /// Copy a file or folder into or out of a sandbox, or out of a snapshot
    Cp(copy::Args),
    /// Make a local folder and one in a sandbox alike, both ways
    Sync(sync::Args),
    /// List, follow and end a sandbox's commands
    #[command(subcommand)]
    Commands(commands::Command),
    /// Look at and change a sandbox's files
    Files(files::Args),
    /// Show or change what a sandbox can reach
    Network(network::Args),
    /// Keep keys that sandboxes' requests carry, and that sandboxes never see
    #[command(subcommand)]
    Secrets(secrets::Command),
    #[command(flatten)]
    Ports(ports::Command),
    /// Draw the snapshots, and where each sandbox stands
    Tree(tree::Args),
    /// Show the files and processes that differ between two snapshots
    Diff(diff::Args),
    /// Check everything in the store, and name what is damaged
    Fsck(fsck::Args),
    #[command(flatten)]
    Disk(disk::Command),
    /// List, remove, export and import snapshots
    #[command(subcommand)]
    Snapshots(snapshots::Command),
    /// Build, list, share, move and remove templates
    #[command(subcommand)]
    Templates(templates::Command),
    /// Make, list and erase tenants, and change their quotas
    #[command(subcommand)]
    Tenants(tenants::Command),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Tokens(tokens::Command),
    #[command(flatten)]
    Observe(observe::Command),
}

fn main() -> ExitCode {
    let words: Vec<_> = env::args_os().skip(1).take(2).map(|word| word.to_string_lossy().into_owned()).collect();
    // These exit with a command's own code, so our failures need codes that programs leave alone.
    let relays_exit_code = matches!(
        words.iter().map(String::as_str).collect::<Vec<_>>()[..],
        ["exec" | "run", ..] | ["commands", "wait" | "attach"]
    );
    let result = match Cli::try_parse() {
        #[cfg(feature = "server")]
        Ok(Cli::Operate(command)) => sandtree_launcher::run(command),
        Ok(Cli::Use(command)) => run(command),
        #[cfg(feature = "server")]
        Ok(Cli::Bench(args)) => bench::run(args),
        Ok(Cli::Completions { shell }) => completions::run(Cli::command(), shell),
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(match (usage.use_stderr(), relays_exit_code) {
                (false, _) => 0,
                (true, false) => 2,
                (true, true) => failure::OWN_FAILURE,
            });
        }
    };
    result.unwrap_or_else(|error| failure::exit(&error, relays_exit_code))
}

fn run(command: Command) -> Result<ExitCode> {
    let mut builder = match command {
        // It reads and hashes local files on this thread, and the connection must be served meanwhile.
        Command::Sync(_) => Builder::new_multi_thread(),
        // On one thread, no message has to cross from one to another.
        _ => Builder::new_current_thread(),
    };
    let runtime = builder.worker_threads(1).enable_all().build()?;
    let result = runtime.block_on(async {
        let client = Client::from_env()?;
        match command {
            Command::Sandbox(command) => sandboxes::run(&client, command).await,
            Command::Exec(args) => exec::run(&client, args).await,
            Command::Code(command) => code::run(&client, command).await,
            #[cfg(feature = "server")]
            Command::Agent(args) => agent::run(&client, *args).await,
            Command::Desktop(args) => desktop::run(&client, args).await,
            #[cfg(feature = "server")]
            Command::Exports(command) => exports::run(&client, command).await,
            #[cfg(feature = "server")]
            Command::Mcp(args) => signals::until_stopped(mcp::run(client, args)).await,
            Command::Cp(args) => signals::until_stopped(copy::run(&client, args)).await,
            Command::Sync(args) => signals::until_stopped(sync::run(&client, args)).await,
            Command::Commands(command) => commands::run(&client, command).await,
            Command::Files(args) => files::run(&client, args).await,
            Command::Tree(args) => tree::run(&client, args).await,
            Command::Diff(args) => diff::run(&client, args).await,
            Command::Fsck(args) => fsck::run(&client, args).await,
            Command::Disk(command) => disk::run(&client, command).await,
            Command::Snapshots(command) => signals::until_stopped(snapshots::run(&client, command)).await,
            Command::Templates(command) => signals::until_stopped(templates::run(&client, command)).await,
            Command::Network(args) => network::run(&client, args).await,
            Command::Secrets(command) => signals::until_stopped(secrets::run(&client, command)).await,
            Command::Ports(command) => ports::run(&client, command).await,
            Command::Tenants(command) => tenants::run(&client, command).await,
            Command::Tokens(command) => tokens::run(&client, command).await,
            Command::Observe(command) => observe::run(&client, command).await,
        }
    });
    // An interrupted download gets a moment to remove its partial file. A write to a full pipe may never end.
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_arguments_clash() {
        super::Cli::command().debug_assert();
    }
}
