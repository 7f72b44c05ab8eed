//! The commands of a sandbox's life, from `create` to `rm`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use sandtree_client::{
    BuildOptions, Client, CreateOptions, ForkOptions, Network, RolledBack, Sandbox, SandboxFilter, SnapshotOptions,
    proto,
};

use crate::{
    args, build, failure, json, network,
    policies::{Policies, Update},
    print,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a sandbox, and print its id
    Create(Box<Create>),
    /// Save a sandbox's files, memory and processes, and print the snapshot's id
    Snapshot {
        id: String,
        /// A name that works wherever the snapshot's id does
        #[arg(long)]
        name: Option<String>,
        /// Add a label to the sandbox's
        #[arg(long, value_name = "K=V", value_parser = args::pair)]
        label: Vec<(String, String)>,
        /// Remove the snapshot after this long, such as 90s, 10m, 2h or 7d
        #[arg(long, value_name = "D", value_parser = args::duration)]
        lifetime: Option<Duration>,
        /// Leave the processes out, for when the container engine can't save one
        #[arg(long)]
        files_only: bool,
    },
    /// Put a sandbox back to a snapshot of its tree
    Rollback {
        id: String,
        snapshot: String,
        /// First take a snapshot of the state that it leaves, and print its id
        #[arg(long)]
        keep: bool,
        /// As --keep, and name that snapshot
        #[arg(long, value_name = "NAME")]
        keep_name: Option<String>,
        /// Print a JSON object, with the side effects
        #[arg(long)]
        json: bool,
    },
    /// Take back a sandbox's last command, and print what was undone
    Undo {
        id: String,
        /// Print a JSON object, with the side effects
        #[arg(long)]
        json: bool,
    },
    /// Start a sandbox's lifetime again
    Renew {
        id: String,
        /// A new length, such as 90s, 10m, 2h or 7d; 0 is for ever
        #[arg(long, value_name = "D", value_parser = args::duration)]
        lifetime: Option<Duration>,
    },
    /// Change a sandbox's lifetime, idle time or checkpoints
    Update(Update),
    /// Copy a sandbox as it is now, and print an id per line
    Fork {
        id: String,
        /// How many copies: all of them are made, or none
        #[arg(short, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
        n: u32,
        /// Add a label to those that the copies inherit
        #[arg(long, value_name = "K=V", value_parser = args::pair)]
        label: Vec<(String, String)>,
        /// On a full host, wait this long for memory, from 0 to 1h [default: the daemon's setting]
        #[arg(long, value_name = "D", value_parser = args::duration)]
        max_wait: Option<Duration>,
    },
    /// Save a sandbox and free its memory
    Pause { id: String },
    /// Wake a paused sandbox, or boot a failed or unresponsive one on its files
    Resume { id: String },
    /// End sandboxes; their snapshots stay
    Rm {
        #[arg(required_unless_present = "label", value_name = "ID")]
        ids: Vec<String>,
        /// End all that have this label; repeat it to require several
        #[arg(long, value_name = "K=V", value_parser = args::pair, conflicts_with = "ids")]
        label: Vec<(String, String)>,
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
#[command(
    mut_arg("after_lifetime", |arg| arg.requires("lifetime")),
    mut_arg("after_idle", |arg| arg.requires("idle_time")),
    mut_arg("keep", |arg| arg.requires("checkpoint"))
)]
pub struct Create {
    /// A recipe's is built on first use: python, node, go, rust, java, cpp, postgres or desktop [default: base]
    template: Option<String>,
    /// Start from an image, which is fetched on first use: [HOST/]NAME[:TAG][@DIGEST], oci:PATH or docker-archive:PATH
    #[arg(long, value_name = "REF", conflicts_with_all = ["template", "from", "cold"])]
    image: Option<String>,
    #[command(flatten)]
    logins: build::Logins,
    /// Restore this snapshot in place of a template
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "template")]
    from: Option<String>,
    /// Boot the snapshot's files with none of its processes, at any size
    #[arg(long, requires = "from", conflicts_with = "template")]
    cold: bool,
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
    /// What it can reach: none, open, or a list such as 'pypi.org,*.github.com:443,203.0.113.0/24' [default: none]
    #[arg(long, value_name = "POLICY")]
    network: Option<Network>,
    /// Add this secret to its requests to the secret's hosts, which --network must allow
    #[arg(long, value_name = "NAME", requires = "network")]
    secret: Vec<String>,
    /// The most processes and threads of all its commands together
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    processes: Option<u32>,
    /// The most bytes a second to and from its disk, such as 512K or 10M
    #[arg(long, value_name = "RATE", value_parser = args::rate)]
    disk_rate: Option<u64>,
    /// The most bytes a second over its network, each way
    #[arg(long, value_name = "RATE", value_parser = args::rate)]
    network_rate: Option<u64>,
    /// On a full host, wait this long for memory, from 0 to 1h [default: the daemon's setting]
    #[arg(long, value_name = "D", value_parser = args::duration)]
    max_wait: Option<Duration>,
    #[command(flatten)]
    policies: Policies,
}

impl Create {
    fn options(self) -> CreateOptions {
        let mut options = match (self.from, self.template) {
            (Some(snapshot), _) if self.cold => CreateOptions::snapshot(snapshot).cold(),
            (Some(snapshot), _) => CreateOptions::snapshot(snapshot),
            (None, Some(template)) => CreateOptions::template(template),
            (None, None) => CreateOptions::default(),
        };
        options = self.cpus.into_iter().fold(options, CreateOptions::cpus);
        options = self.memory.into_iter().fold(options, CreateOptions::memory_mib);
        options = self.disk.into_iter().fold(options, CreateOptions::disk_mib);
        options = self.env.into_iter().fold(options, |options, (name, value)| options.env(name, value));
        options = self.label.into_iter().fold(options, |options, (key, value)| options.label(key, value));
        let network = self.network.map(|network| self.secret.into_iter().fold(network, Network::secret));
        options = network.into_iter().fold(options, CreateOptions::network);
        options = self.processes.into_iter().fold(options, CreateOptions::processes);
        options = self.disk_rate.into_iter().fold(options, CreateOptions::disk_bytes_per_second);
        options = self.network_rate.into_iter().fold(options, CreateOptions::network_bytes_per_second);
        options = self.max_wait.into_iter().fold(options, CreateOptions::max_wait);
        self.policies.add_to(options)
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Create(mut create) => {
            if let Some(image) = &create.image {
                create.template = Some(build::build(client, BuildOptions::image(image), &create.logins).await?.name);
            } else if let Some(template) = &create.template {
                build::prepare(client, template).await?;
            }
            print::line(client.create(create.options()).await?.id())?;
        }
        Command::Snapshot { id, name, label, lifetime, files_only } => {
            let options = name.map(SnapshotOptions::named).unwrap_or_default();
            let options = label.into_iter().fold(options, |options, (key, value)| options.label(key, value));
            let options = lifetime.into_iter().fold(options, SnapshotOptions::lifetime);
            let options = if files_only { options.files_only() } else { options };
            print::line(client.sandbox(id).snapshot(options).await?.id)?;
        }
        Command::Rollback { id, snapshot, keep: false, keep_name: None, json } => {
            report(&client.sandbox(id).rollback(&snapshot).await?, json)?;
        }
        Command::Rollback { id, snapshot, keep_name, json, .. } => {
            let rolled_back = client.sandbox(id).rollback_keeping(&snapshot, keep_name.as_deref()).await?;
            ensure!(rolled_back.kept.is_some(), "the daemon rolled back, but kept no snapshot");
            report(&rolled_back, json)?;
        }
        Command::Undo { id, json } => {
            let mut undone = client.sandbox(&id).undo().await?;
            // Standard output has only the commands.
            let left = undone.kept.take_if(|_| !json);
            report(&undone, json)?;
            left.inspect(|left| note_how_to_redo(&id, &left.id));
        }
        Command::Renew { id, lifetime } => drop(client.sandbox(id).renew(lifetime).await?),
        Command::Update(update) => update.run(client).await?,
        Command::Fork { id, n, label, max_wait } => {
            let options = max_wait.into_iter().fold(ForkOptions::default(), ForkOptions::max_wait);
            let options = label.into_iter().fold(options, |options, (key, value)| options.label(key, value));
            client.sandbox(id).fork_with(n, options).await?.iter().try_for_each(|child| print::line(child.id()))?;
        }
        Command::Pause { id } => drop(client.sandbox(id).pause().await?),
        Command::Resume { id } => {
            if let Some(crash) = client.sandbox(&id).resume().await?.crash {
                print::note(format_args!("{id} {}", sandtree_client::describe_recovery(&crash)));
            }
        }
        Command::Rm { label, .. } if !label.is_empty() => {
            let ids: Vec<_> = client.sandboxes(labelled(label)).await?.into_iter().map(|found| found.id).collect();
            let remove = async |id: &String| {
                failure::ignore_not_found(client.sandbox(id).delete().await).context(format!("can't remove {id}"))
            };
            return Ok(failure::for_each(&ids, remove).await);
        }
        Command::Rm { ids, .. } => {
            let remove = async |id: &String| client.sandbox(id).delete().await.context(format!("can't remove {id}"));
            return Ok(failure::for_each(&ids, remove).await);
        }
        Command::Ls { label, json } => list(&client.sandboxes(labelled(label)).await?, json)?,
        Command::Logs { id, follow } => logs(&client.sandbox(id), follow).await?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn report(rolled_back: &RolledBack, as_json: bool) -> Result<()> {
    if as_json {
        let RolledBack { sandbox, kept, undone_commands, side_effects, .. } = rolled_back.clone();
        let (sandbox, side_effects) = (Some(sandbox), Some(side_effects));
        return print::message(&proto::UndoCommandResponse { sandbox, kept, undone_commands, side_effects });
    }
    rolled_back.kept.iter().try_for_each(|kept| print::line(&kept.id))?;
    rolled_back.undone_commands.iter().try_for_each(|command| print::line(print::escape(command)))?;
    network::report(&rolled_back.side_effects);
    Ok(())
}

pub fn note_how_to_redo(sandbox: &str, snapshot: &str) {
    print::note(format_args!("to get back what was undone, run `sandtree rollback {sandbox} {snapshot}`"));
}

fn labelled(labels: Vec<(String, String)>) -> SandboxFilter {
    labels.into_iter().fold(SandboxFilter::default(), |filter, (key, value)| filter.label(key, value))
}

fn list(sandboxes: &[proto::Sandbox], as_json: bool) -> Result<()> {
    let heads = ["ID", "STATE", "TEMPLATE", "CPUS", "MEMORY", "NETWORK", "SNAPSHOT", "AGE", "EXPIRES", "LABELS"];
    print::listing(sandboxes, as_json, heads, |sandbox| {
        let size = sandbox.size.unwrap_or_default();
        [
            sandbox.id.clone(),
            json::word(sandbox.state()),
            sandbox.template.clone(),
            size.cpus.to_string(),
            format!("{} MiB", size.memory_mib),
            json::network_mode(&sandbox.network.clone().unwrap_or_default()),
            sandbox.snapshot_id.clone(),
            print::age(sandbox.create_time),
            print::time_left(sandbox.expire_time),
            print::labels(&sandbox.labels),
        ]
    })?;
    for sandbox in sandboxes.iter().filter(|sandbox| !as_json && !sandbox.failure.is_empty()) {
        print::note(format_args!("{} failed: {}", sandbox.id, sandbox.failure));
    }
    if !as_json && sandboxes.iter().any(|sandbox| sandbox.state() == proto::SandboxState::Stalled) {
        print::note("the host's disk is full; stalled sandboxes run on once you remove snapshots or sandboxes");
    }
    Ok(())
}

async fn logs(sandbox: &Sandbox, follow: bool) -> Result<()> {
    print::guest_text(if follow { sandbox.follow_logs().await? } else { sandbox.logs().await? }).await
}
