//! The tree in Graphviz's language.

use sandtree_client::proto::Sandbox;

use super::{Forest, commands, details, sandbox_label, title};
use crate::print;

pub fn lines(forest: &Forest) -> Vec<String> {
    let mut lines = vec!["digraph sandtree {".into(), "  node [shape=box, fontname=monospace];".into()];
    for at in forest.parents_first() {
        let node = &forest.nodes[at];
        let id = text(&node.snapshot.id);
        let label = [title(node.snapshot), details(node.snapshot)].into_iter().chain(commands(node.snapshot));
        let label: String = label.map(|line| text(&line) + "\\l").collect();
        lines.push(format!("  \"{id}\" [label=\"{label}\"];"));
        for &child in &node.children {
            lines.push(format!("  \"{id}\" -> \"{}\";", text(&forest.nodes[child].snapshot.id)));
        }
        for child in &node.sandboxes {
            lines.push(sandbox(child));
            lines.push(format!("  \"{id}\" -> \"{}\" [style=dashed];", text(&child.id)));
        }
    }
    lines.extend(forest.unattached.iter().copied().map(sandbox));
    lines.push("}".into());
    lines
}

fn sandbox(sandbox: &Sandbox) -> String {
    format!("  \"{}\" [shape=ellipse, label=\"{}\"];", text(&sandbox.id), text(&sandbox_label(sandbox)))
}

/// For use between quotes. Graphviz reads entities there, refuses a very long string, and copies two characters that
/// XML forbids into its SVG.
fn text(text: &str) -> String {
    let text = print::escape(&print::cut(text, 200)).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
