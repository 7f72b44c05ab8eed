//! `sandtree fsck`.

use std::process::ExitCode;

use anyhow::Result;
use sandtree_client::{
    Client,
    proto::{Damage, damage::Subject},
};

use crate::print;

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, Args { json }: Args) -> Result<ExitCode> {
    let report = client.check_store().await?;
    if json {
        print::message(&report)?;
    } else {
        report.damage.iter().map(describe).try_for_each(print::line)?;
        let found = match report.damage.len() {
            0 => "no damage".into(),
            count => print::count(count as u64, "problem"),
        };
        let (snapshots, files) =
            (print::count(report.checked_snapshots, "snapshot"), print::count(report.checked_files, "file"));
        print::note(format_args!("checked {snapshots} and {files}: {found}"));
    }
    Ok(if report.damage.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(damage: &Damage) -> String {
    let subject = match &damage.subject {
        Some(Subject::SnapshotId(id)) if damage.name.is_empty() => format!("snapshot {id}"),
        Some(Subject::SnapshotId(id)) => format!("snapshot {id} ({})", damage.name),
        Some(Subject::Template(name)) => format!("template {name}"),
        Some(Subject::FileDigest(digest)) => format!("file {digest}"),
        None => "catalog".into(),
    };
    print::escape(&format!("{subject}: {}", damage.problem))
}
