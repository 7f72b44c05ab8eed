//! The commands of a sandbox's life, from `create` to `rm`.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::value_parser;
use futures::TryStreamExt;
use sandtree_client::{Client, CreateOptions, Sandbox, SandboxFilter, SnapshotOptions, proto};

use crate::{args, failure, json, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a sandbox, and print its id
    Create(Create),
    /// Save a sandbox's files, memory and processes, and print the snapshot's id
    Snapshot {
        id: String,
        /// A name that works wherever the snapshot's id does
        #[arg(long)]
        name: Option<String>,
        /// Add a label to the sandbox's
        #[arg(long, value_name = "K=V", value_parser = args::pair)]
        label: Vec<(String, String)>,
    },
    /// Put a sandbox back to a snapshot of its tree
    Rollback { id: String, snapshot: String },
    /// Copy a sandbox as it is now, and print an id per line
    Fork {
        id: String,
        /// How many copies: all of them are made, or none
        #[arg(short, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
        n: u32,
    },
    /// Save a sandbox and free its memory
    Pause { id: String },
    /// Bring back a sandbox that is paused or has failed
    Resume { id: String },
    /// End sandboxes; their snapshots stay
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// List the sandboxes
    Ls {
        /// Only those with this label
        #[arg(long, value_name = "K=V", value_parser = args::pair)]
        label: Vec<(String, String)>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a sandbox's console and its changes of state
    Logs {
        id: String,
        /// Keep printing until the sandbox is removed
        #[arg(short, long)]
        follow: bool,
    },
}

#[derive(clap::Args)]
pub struct Create {
    /// [default: base]
    template: Option<String>,
    /// Restore this snapshot in place of a template
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "template")]
    from: Option<String>,
    /// A decimal quota; the machine has as many vCPUs as its ceiling
    #[arg(long, value_name = "N", value_parser = args::cpus)]
    cpus: Option<f64>,
    /// Rounded up to a multiple of 128
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    memory: Option<u32>,
    /// The size of the writable disk
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    disk: Option<u32>,
    /// Set a variable for every command
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    env: Vec<(String, String)>,
    /// Add a label
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    label: Vec<(String, String)>,
    /// What the sandbox can reach
    #[arg(long, value_name = "POLICY")]
    network: Option<Network>,
}

#[derive(Clone, clap::ValueEnum)]
enum Network {
    None,
}

impl Create {
    fn options(self) -> CreateOptions {
        let mut options = match (self.from, self.template) {
            (Some(snapshot), _) => CreateOptions::snapshot(snapshot),
            (None, Some(template)) => CreateOptions::template(template),
            (None, None) => CreateOptions::default(),
        };
        options = self.cpus.into_iter().fold(options, CreateOptions::cpus);
        options = self.memory.into_iter().fold(options, CreateOptions::memory_mib);
        options = self.disk.into_iter().fold(options, CreateOptions::disk_mib);
        options = self.env.into_iter().fold(options, |options, (name, value)| options.env(name, value));
        options = self.label.into_iter().fold(options, |options, (key, value)| options.label(key, value));
        match self.network {
            Some(Network::None) => options.network(proto::NetworkPolicy { mode: proto::NetworkMode::None.into() }),
            None => options,
        }
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Create(create) => print::line(client.create(create.options()).await?.id())?,
        Command::Snapshot { id, name, label } => {
            let options = name.map(SnapshotOptions::named).unwrap_or_default();
            let options = label.into_iter().fold(options, |options, (key, value)| options.label(key, value));
            print::line(client.sandbox(id).snapshot(options).await?.id)?;
        }
        Command::Rollback { id, snapshot } => drop(client.sandbox(id).rollback(&snapshot).await?),
        Command::Fork { id, n } => {
            client.sandbox(id).fork(n).await?.iter().try_for_each(|child| print::line(child.id()))?;
        }
        Command::Pause { id } => drop(client.sandbox(id).pause().await?),
        Command::Resume { id } => drop(client.sandbox(id).resume().await?),
        Command::Rm { ids } => {
            let remove = async |id: &String| client.sandbox(id).delete().await.context(format!("can't remove {id}"));
            return Ok(failure::for_each(&ids, remove).await);
        }
        Command::Ls { label, json } => {
            let filter = label.into_iter().fold(SandboxFilter::default(), |all, (key, value)| all.label(key, value));
            list(&client.sandboxes(filter).await?, json)?;
        }
        Command::Logs { id, follow } => logs(&client.sandbox(id), follow).await?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(sandboxes: &[proto::Sandbox], as_json: bool) -> Result<()> {
    let heads = ["ID", "STATE", "TEMPLATE", "CPUS", "MEMORY", "SNAPSHOT", "AGE", "LABELS"];
    print::listing(sandboxes, as_json, json::sandbox, heads, |sandbox| {
        let size = sandbox.size.unwrap_or_default();
        [
            sandbox.id.clone(),
            json::state(sandbox),
            sandbox.template.clone(),
            size.cpus.to_string(),
            format!("{} MiB", size.memory_mib),
            sandbox.snapshot_id.clone(),
            print::age(sandbox.create_time),
            print::labels(&sandbox.labels),
        ]
    })?;
    for sandbox in sandboxes.iter().filter(|sandbox| !as_json && !sandbox.failure.is_empty()) {
        print::note(format_args!("{} failed: {}", sandbox.id, sandbox.failure));
    }
    Ok(())
}

async fn logs(sandbox: &Sandbox, follow: bool) -> Result<()> {
    let mut chunks = if follow { sandbox.follow_logs().await? } else { sandbox.logs().await? };
    let mut escaper = io::stdout().is_terminal().then(print::Escaper::default);
    while let Some(chunk) = chunks.try_next().await? {
        print::stdout(match &mut escaper {
            Some(escaper) => escaper.push(&chunk).into(),
            None => chunk,
        })
        .await?;
    }
    print::stdout(escaper.map(print::Escaper::finish).unwrap_or_default().into()).await
}
