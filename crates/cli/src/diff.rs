//! `sandtree diff`.

use std::process::ExitCode;

use anyhow::Result;
use sandtree_client::{
    Client,
    proto::{DiffSnapshotsResponse, FileKind},
};

use crate::{json, print};

#[derive(clap::Args)]
pub struct Args {
    /// The snapshot to compare from
    #[arg(value_name = "A")]
    from: String,
    /// The snapshot to compare to
    #[arg(value_name = "B")]
    to: String,
    /// Only the files in this folder
    #[arg(long, value_name = "DIR")]
    path: Option<String>,
    /// Print a patch of one folder, by default the template's, for `git apply`
    #[arg(long, conflicts_with = "json")]
    patch: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, Args { from, to, path, patch, json }: Args) -> Result<ExitCode> {
    if patch {
        print::guest_text(client.patch(&from, &to, path.as_deref()).await?).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let diff = client.diff(&from, &to, path.as_deref()).await?;
    if json {
        print::message(&diff)?;
    } else {
        lines(&diff).try_for_each(print::line)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn lines(diff: &DiffSnapshotsResponse) -> impl Iterator<Item = String> {
    let files = diff.files.iter().filter_map(|change| {
        let file = change.file.as_ref()?;
        let slash = if file.kind() == FileKind::Folder && !file.path.ends_with('/') { "/" } else { "" };
        Some(format!("{:7}  {}{slash}", json::word(change.kind()), file.path))
    });
    let processes = diff.processes.iter().map(|change| {
        format!("{:7}  {} {}", json::process_change_kind(change), change.pid, print::cut(&change.argv.join(" "), 200))
    });
    files.chain(processes).map(|line| print::escape(&line))
}

#[cfg(test)]
mod tests {
    use sandtree_client::proto::{ChangeKind, FileChange, FileInfo, ProcessChange};

    use super::*;

    #[test]
    fn each_change_is_one_line() {
        let file = |change: ChangeKind, kind: FileKind, path: &str| FileChange {
            kind: change.into(),
            file: Some(FileInfo { path: path.into(), kind: kind.into(), ..Default::default() }),
        };
        let diff = DiffSnapshotsResponse {
            files: vec![
                file(ChangeKind::Added, FileKind::Folder, "/a"),
                file(ChangeKind::Removed, FileKind::Link, "/b\nc"),
            ],
            processes: vec![ProcessChange {
                kind: ChangeKind::Removed.into(),
                pid: 7,
                argv: vec!["sleep".into(), "9".into()],
            }],
        };
        assert_eq!(lines(&diff).collect::<Vec<_>>(), ["added    /a/", "removed  /b\\nc", "ended    7 sleep 9"]);
    }
}
