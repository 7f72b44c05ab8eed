//! `sandtree snapshots`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use sandtree_client::{Client, SnapshotFilter};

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
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove snapshots; no other snapshot or sandbox is harmed
    Rm {
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ls { id, label, json } => {
            let filter = SnapshotFilter::default().sandbox(id.unwrap_or_default());
            let filter = label.into_iter().fold(filter, |filter, (key, value)| filter.label(key, value));
            let heads = ["ID", "NAME", "PARENT", "KIND", "SANDBOX", "MEMORY", "DISK", "AGE"];
            print::listing(&client.snapshots(filter).await?, json, json::snapshot, heads, |snapshot| {
                [
                    snapshot.id.clone(),
                    snapshot.name.clone(),
                    snapshot.parent_id.clone(),
                    json::snapshot_kind(snapshot),
                    snapshot.sandbox_id.clone(),
                    HumanBytes(snapshot.memory_bytes).to_string(),
                    HumanBytes(snapshot.disk_bytes).to_string(),
                    print::age(snapshot.create_time),
                ]
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Rm { snapshots } => {
            let remove = async |id: &String| client.delete_snapshot(id).await.context(format!("can't remove {id}"));
            Ok(failure::for_each(&snapshots, remove).await)
        }
    }
}
