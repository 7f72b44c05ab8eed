//! What the tools say, within what a model can read.

use std::fmt::Write;

use sandtree_client::proto::{self, ChangeKind};

use crate::limits::TOOL_TEXT_BYTES;

/// The label that holds a checkpoint's note.
pub const NOTE: &str = "note";

/// Keeps the start and the end, where commands say what they did and why they failed.
pub fn cut(text: &str) -> String {
    if text.len() <= TOOL_TEXT_BYTES {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(TOOL_TEXT_BYTES / 2), text.ceil_char_boundary(text.len() - TOOL_TEXT_BYTES / 2));
    format!("{}\n[{} bytes are cut here; ask for less, or search it]\n{}", &text[..head], tail - head, &text[tail..])
}

/// Those that have any text, each under its title if it has one.
pub fn sections<const N: usize>(parts: [(&str, &str); N]) -> String {
    let shown = parts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(title, text)| match title {
        "" => text.trim_end_matches('\n').to_owned(),
        _ => format!("[{title}]\n{}", text.trim_end_matches('\n')),
    });
    Some(shown.collect::<Vec<_>>().join("\n")).filter(|text| !text.is_empty()).unwrap_or("[no output]".into())
}

pub fn diff(diff: &proto::DiffSnapshotsResponse) -> String {
    let verb = |kind, verbs: [&'static str; 3]| verbs[usize::from(kind != ChangeKind::Added) + usize::from(kind == ChangeKind::Removed)];
    let files = diff.files.iter().filter_map(|it| Some(format!("{} {}", verb(it.kind(), ["added", "changed", "removed"]), it.file.as_ref()?.path)));
    let processes = diff.processes.iter().map(|it| format!("{} process {}: {}", verb(it.kind(), ["started", "changed", "ended"]), it.pid, it.argv.join(" ")));
    files.chain(processes).collect::<Vec<_>>().join("\n")
}

pub fn tree(sandboxes: &[proto::Sandbox], snapshots: &[proto::Snapshot]) -> String {
    let known = |id: &str| snapshots.iter().find(|snapshot| snapshot.id == id).map_or("the start", |snapshot| &snapshot.id);
    let mut text = String::new();
    for snapshot in snapshots {
        let _ = write!(text, "checkpoint {}, after {}", snapshot.id, known(&snapshot.parent_id));
        let words = [Some(&snapshot.name), snapshot.labels.get(NOTE)].into_iter().flatten().filter(|words| !words.is_empty());
        text.extend(words.map(|words| format!(": {words}")));
        text.push('\n');
    }
    for (at, sandbox) in sandboxes.iter().enumerate() {
        let kind = if at == 0 { "main sandbox" } else { "fork" };
        let _ = writeln!(text, "{kind} {}, after {}", sandbox.id, known(&sandbox.nearest_snapshot_id));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_loses_its_middle_and_says_how_much() {
        assert_eq!(cut(&"a".repeat(TOOL_TEXT_BYTES)).len(), TOOL_TEXT_BYTES);
        let shown = cut(&format!("<{}>", "é".repeat(TOOL_TEXT_BYTES / 2)));
        assert!(shown.starts_with("<é") && shown.ends_with("é>") && shown.contains("é\n[4 bytes are cut"), "{shown}");
    }
}
