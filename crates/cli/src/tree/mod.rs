//! `sandtree tree`. A chain can be tens of thousands deep, so nothing here recurses and no output nests.

mod dot;
mod draw;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, process::ExitCode};

use anyhow::Result;
use indicatif::HumanBytes;
use sandtree_client::{
    Client, SandboxFilter, SnapshotFilter,
    proto::{Sandbox, Snapshot, SnapshotKind},
};
use serde_json::Value;

use crate::{json, print};

#[derive(clap::Args)]
pub struct Args {
    /// Only the tree that this belongs to
    #[arg(value_name = "SANDBOX|SNAPSHOT")]
    member: Option<String>,
    /// Print a JSON array of the snapshots, parents first
    #[arg(long, conflicts_with = "dot")]
    json: bool,
    /// Print a graph for Graphviz
    #[arg(long)]
    dot: bool,
}

pub async fn run(client: &Client, Args { member, json, dot }: Args) -> Result<ExitCode> {
    let tree_id = match member {
        Some(id) if id.starts_with("sb-") => Some(client.sandbox(id).info().await?.tree_id),
        Some(snapshot) => Some(client.snapshot(&snapshot).await?.tree_id),
        None => None,
    };
    // Sandboxes first: a snapshot that one takes meanwhile is then merely drawn below it.
    let mut sandboxes = client.sandboxes(SandboxFilter::default()).await?;
    sandboxes.retain(|sandbox| tree_id.as_ref().is_none_or(|id| *id == sandbox.tree_id));
    let snapshots = client.snapshots(tree_id.into_iter().fold(SnapshotFilter::default(), SnapshotFilter::tree)).await?;
    let forest = Forest::new(&snapshots, &sandboxes);
    let lines = match (json, dot) {
        (true, _) => return print::json(&forest.json()).map(|()| ExitCode::SUCCESS),
        (_, true) => dot::lines(&forest),
        _ => draw::lines(&forest),
    };
    if !lines.is_empty() {
        print::line(lines.join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

struct Forest<'a> {
    nodes: Vec<Node<'a>>,
    /// Indexes into `nodes`. A snapshot whose parent isn't listed is a root.
    roots: Vec<usize>,
    /// Those with no listed snapshot at or above them.
    unattached: Vec<&'a Sandbox>,
}

struct Node<'a> {
    snapshot: &'a Snapshot,
    children: Vec<usize>,
    sandboxes: Vec<&'a Sandbox>,
}

impl<'a> Forest<'a> {
    fn new(snapshots: &'a [Snapshot], sandboxes: &'a [Sandbox]) -> Self {
        let places: HashMap<_, _> = snapshots.iter().enumerate().map(|(at, snapshot)| (&snapshot.id, at)).collect();
        let nodes = snapshots.iter().map(|snapshot| Node { snapshot, children: Vec::new(), sandboxes: Vec::new() });
        let mut forest = Self { nodes: nodes.collect(), roots: Vec::new(), unattached: Vec::new() };
        for (at, snapshot) in snapshots.iter().enumerate() {
            match places.get(&snapshot.parent_id) {
                Some(&parent) => forest.nodes[parent].children.push(at),
                None => forest.roots.push(at),
            }
        }
        for sandbox in sandboxes {
            match places.get(&sandbox.nearest_snapshot_id) {
                Some(&at) => forest.nodes[at].sandboxes.push(sandbox),
                None => forest.unattached.push(sandbox),
            }
        }
        forest
    }

    fn parents_first(&self) -> Vec<usize> {
        let (mut order, mut stack) = (Vec::new(), self.roots.iter().rev().copied().collect::<Vec<_>>());
        while let Some(at) = stack.pop() {
            order.push(at);
            stack.extend(self.nodes[at].children.iter().rev());
        }
        order
    }

    fn json(&self) -> Value {
        let entry = |node: &Node| {
            let mut entry = json::message(node.snapshot);
            entry["sandboxes"] = node.sandboxes.iter().map(|sandbox| sandbox.id.as_str()).collect();
            entry
        };
        self.parents_first().into_iter().map(|at| entry(&self.nodes[at])).collect()
    }
}

fn title(snapshot: &Snapshot) -> String {
    if snapshot.name.is_empty() { snapshot.id.clone() } else { format!("{} ({})", snapshot.id, snapshot.name) }
}

fn details(snapshot: &Snapshot) -> String {
    let mut details = vec![
        match snapshot.kind() {
            SnapshotKind::Template => format!("template {}", snapshot.template),
            _ => json::word(snapshot.kind()),
        },
        HumanBytes(snapshot.memory_bytes.saturating_add(snapshot.disk_bytes)).to_string(),
    ];
    details.extend(snapshot.create_time.map(|time| format!("{} ago", print::age(Some(time)))));
    if !snapshot.git_commit.is_empty() {
        details.push(format!("git {}", snapshot.git_commit.chars().take(10).collect::<String>()));
    }
    if !snapshot.cold_only_reason.is_empty() {
        details.push("cold only".into());
    }
    details.join(", ")
}

/// The last few that led to the snapshot. `--json` has all that the daemon keeps.
fn commands(snapshot: &Snapshot) -> Vec<String> {
    const MOST: usize = 3;
    const LONGEST: usize = 72;
    let shown = &snapshot.commands[snapshot.commands.len().saturating_sub(MOST)..];
    let earlier = snapshot.command_count.saturating_sub(shown.len() as u64);
    let earlier = (earlier > 0).then(|| format!("… {}", print::count(earlier, "earlier command")));
    earlier.into_iter().chain(shown.iter().map(|command| format!("$ {}", print::cut(command, LONGEST)))).collect()
}

fn sandbox_label(sandbox: &Sandbox) -> String {
    format!("{} {}", sandbox.id, json::word(sandbox.state()))
}
