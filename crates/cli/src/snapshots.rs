//! `sandtree snapshots`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use indicatif::HumanBytes;
use sandtree_client::{Client, ImportOptions, SnapshotFilter};

use crate::{args, failure, json, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the snapshots, oldest first
    Ls {
        /// Only those that this sandbox took
        id: Option<String>,
        /// Only those with this label
        #[arg(long, value_name = "K=V", value_parser = args::pair)]
        label: Vec<(String, String)>,
        /// Only those whose git commit starts with these 4 or more hex digits
        #[arg(long, value_name = "PREFIX", value_parser = NonEmptyStringValueParser::new())]
        commit: Option<String>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove snapshots; no other snapshot or sandbox is harmed
    Rm {
        #[arg(required_unless_present = "label", value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
        /// Remove all that have this label; repeat it to require several
        #[arg(long, value_name = "K=V", value_parser = args::pair, conflicts_with = "snapshots")]
        label: Vec<(String, String)>,
    },
    /// Write a snapshot and its image to one file
    Export { snapshot: String, file: PathBuf },
    /// Add an exported snapshot as a new tree, and print its id
    Import {
        file: PathBuf,
        /// In place of the exported name
        #[arg(long)]
        name: Option<String>,
        /// Leave out the memory and the VM state, as you should for an export that you don't trust
        #[arg(long)]
        files_only: bool,
    },
}

fn labelled(labels: Vec<(String, String)>) -> SnapshotFilter {
    labels.into_iter().fold(SnapshotFilter::default(), |filter, (key, value)| filter.label(key, value))
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ls { id, label, commit, json } => {
            let filter = labelled(label).sandbox(id.unwrap_or_default()).git_commit(commit.unwrap_or_default());
            let heads = ["ID", "NAME", "PARENT", "KIND", "SANDBOX", "MEMORY", "DISK", "AGE"];
            print::listing(&client.snapshots(filter).await?, json, heads, |snapshot| {
                [
                    snapshot.id.clone(),
                    snapshot.name.clone(),
                    snapshot.parent_id.clone(),
                    json::word(snapshot.kind()),
                    snapshot.sandbox_id.clone(),
                    HumanBytes(snapshot.memory_bytes).to_string(),
                    HumanBytes(snapshot.disk_bytes).to_string(),
                    print::age(snapshot.create_time),
                ]
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Export { snapshot, file } => {
            client.export_snapshot(&snapshot, &file).await?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Import { file, name, files_only } => {
            let snapshot = client.import_snapshot(&file, ImportOptions { name, files_only }).await?;
            print::line(&snapshot.id)?;
            if !snapshot.cold_only_reason.is_empty() {
                print::note(format_args!(
                    "only a cold boot is possible: {}\n`sandtree create --from {} --cold` boots its files.",
                    snapshot.cold_only_reason, snapshot.id
                ));
            }
            Ok(ExitCode::SUCCESS)
        }
        Command::Rm { label, .. } if !label.is_empty() => {
            let ids: Vec<_> = client.snapshots(labelled(label)).await?.into_iter().map(|found| found.id).collect();
            let remove = async |id: &String| {
                failure::ignore_not_found(client.delete_snapshot(id).await).context(format!("can't remove {id}"))
            };
            Ok(failure::for_each(&ids, remove).await)
        }
        Command::Rm { snapshots, .. } => {
            let remove = async |id: &String| client.delete_snapshot(id).await.context(format!("can't remove {id}"));
            Ok(failure::for_each(&snapshots, remove).await)
        }
    }
}
