//! The tree as text.
//!
//! A snapshot's largest branch goes on in its column, and the others are set in and drawn before it. A branch that is
//! set in has at most half of its parent's snapshots, so a million of them need twenty levels at most.

use super::{Forest, commands, details, sandbox_label, title};
use crate::print;

pub fn lines(forest: &Forest) -> Vec<String> {
    let mut sizes = vec![1; forest.nodes.len()];
    for at in forest.parents_first().into_iter().rev() {
        sizes[at] += forest.nodes[at].children.iter().map(|&child| sizes[child]).sum::<usize>();
    }
    let mut lines = Vec::new();
    for &root in &forest.roots {
        separate(&mut lines);
        // A snapshot, how far it is set in, and whether it starts a branch.
        let mut stack = vec![(root, 0, false)];
        while let Some((at, level, branches)) = stack.pop() {
            let node = &forest.nodes[at];
            let margin = "│ ".repeat(level);
            let lead = if branches { "│ ".repeat(level - 1) + "├─" } else { margin.clone() };
            lines.push(format!("{lead}● {}  {}", title(node.snapshot), details(node.snapshot)));
            let rail = if node.children.is_empty() && node.sandboxes.is_empty() { ' ' } else { '│' };
            lines.extend(commands(node.snapshot).iter().map(|command| format!("{margin}{rail}   {command}")));
            for (count, sandbox) in (1..).zip(&node.sandboxes) {
                let corner = if count == node.sandboxes.len() && node.children.is_empty() { '└' } else { '├' };
                lines.push(format!("{margin}{corner}─▶ {}", sandbox_label(sandbox)));
            }
            if let Some(&largest) = node.children.iter().max_by_key(|&&child| sizes[child]) {
                stack.push((largest, level, false));
                let others = node.children.iter().rev().filter(|&&child| child != largest);
                stack.extend(others.map(|&child| (child, level + 1, true)));
            }
        }
    }
    if !forest.unattached.is_empty() {
        separate(&mut lines);
    }
    lines.extend(
        forest.unattached.iter().map(|sandbox| format!("▶ {}, with no snapshot above it", sandbox_label(sandbox))),
    );
    lines.iter().map(|line| print::escape(line)).collect()
}

fn separate(lines: &mut Vec<String>) {
    if !lines.is_empty() {
        lines.push(String::new());
    }
}
