//! Diffs and trees, in words for a model.

use std::fmt::Write;

use sandtree_client::proto::{self, ChangeKind};

/// The label that holds a checkpoint's note.
pub const NOTE: &str = "note";

pub const NO_CHANGES: &str = "nothing differs";

pub fn diff(diff: &proto::DiffSnapshotsResponse) -> String {
    let verb = |kind, verbs: [&'static str; 3]| {
        verbs[usize::from(kind != ChangeKind::Added) + usize::from(kind == ChangeKind::Removed)]
    };
    let files = diff.files.iter().filter_map(|it| {
        Some(format!("{} {}", verb(it.kind(), ["added", "changed", "removed"]), it.file.as_ref()?.path))
    });
    let processes = diff.processes.iter().map(|it| {
        format!("{} process {}: {}", verb(it.kind(), ["started", "changed", "ended"]), it.pid, it.argv.join(" "))
    });
    let lines: Vec<_> = files.chain(processes).collect();
    if lines.is_empty() { NO_CHANGES.into() } else { lines.join("\n") }
}

pub fn tree(sandboxes: &[proto::Sandbox], snapshots: &[proto::Snapshot]) -> String {
    let known =
        |id: &str| snapshots.iter().find(|snapshot| snapshot.id == id).map_or("the start", |snapshot| &snapshot.id);
    let mut text = String::new();
    for snapshot in snapshots {
        let kind = match snapshot.kind() {
            proto::SnapshotKind::Fork => "fork point (it goes with its forks)",
            proto::SnapshotKind::Pause => "pause point (it goes when no sandbox needs it)",
            _ => "checkpoint",
        };
        let _ = write!(text, "{kind} {}, after {}", snapshot.id, known(&snapshot.parent_id));
        let words =
            [Some(&snapshot.name), snapshot.labels.get(NOTE)].into_iter().flatten().filter(|words| !words.is_empty());
        text.extend(words.map(|words| format!(": {words}")));
        text.push('\n');
    }
    for (at, sandbox) in sandboxes.iter().enumerate() {
        let kind = if at == 0 { "main sandbox" } else { "fork" };
        let _ = writeln!(text, "{kind} {}, after {}", sandbox.id, known(&sandbox.nearest_snapshot_id));
    }
    text
}
