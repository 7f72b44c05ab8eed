//! Carries out a plan. A path that has changed since the scan is left for the next round, and a step that fails
//! stops only itself and what is below it.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::{
    FolderPair, Problems, concurrently,
    contents::Contents,
    listing::{self, Item},
    plan::{Conflict, Plan, Step},
    pull, push,
    scan::{Listings, Scan},
    state::State,
    trash::Trash,
    tree::{self, Entry, Side},
};
use crate::{failure, print};

pub struct Applier<'a> {
    pub pair: &'a FolderPair,
    pub scan: &'a Scan,
    pub contents: &'a Contents,
    pub state: &'a mut State,
    pub listings: &'a mut Listings,
    pub problems: &'a mut Problems,
    pub trash: &'a mut Trash,
    /// The paths whose steps were not carried out.
    pub blocked: HashSet<String>,
    /// The paths that changed meanwhile, and need another round.
    pub stale: BTreeSet<String>,
    /// The conflict copies that the plan makes.
    pub made: HashSet<String>,
    /// What to say about the copies that it did not foresee.
    pub kept: Vec<String>,
}

impl Applier<'_> {
    /// Gives the lines that tell what was done.
    pub async fn apply(&mut self, plan: &Plan) -> Result<Vec<String>> {
        let copies = plan.conflicts.iter().filter_map(|conflict| match conflict {
            Conflict::BothChanged { path, copy, .. } => Some((path, copy)),
            Conflict::Removed { .. } => None,
        });
        self.made = copies.clone().map(|(_, copy)| copy.path.clone()).collect();
        self.apply_steps(&copies.clone().map(|(_, copy)| copy).collect::<Vec<_>>()).await?;
        for (path, copy) in copies {
            if self.is_blocked(&copy.path) {
                self.blocked.insert(path.clone());
            }
        }
        self.apply_steps(&plan.steps.iter().collect::<Vec<_>>()).await?;
        Ok(self.describe_changes(plan))
    }

    async fn apply_steps(&mut self, steps: &[&Step]) -> Result<()> {
        self.fetch_contents(steps).await?;
        pull::pull(self, &self.pending_steps(steps, Side::Local))?;
        self.check_remote(&self.pending_steps(steps, Side::Remote)).await?;
        push::push(self, &self.pending_steps(steps, Side::Remote)).await?;
        for step in steps {
            if self.is_blocked(&step.path) {
                continue;
            }
            // A conflict copy is new on both sides. It counts as the user's, so that no rollback removes it.
            let (received, sent) = (step.changes_content(Side::Local), step.changes_content(Side::Remote));
            if received || sent || step.want.is_none() {
                self.state.origins.record(step, received && !sent, self.scan);
            }
            match &step.want {
                Some(want) => self.state.base.insert(step.path.clone(), want.clone()),
                None => self.state.base.remove(&step.path),
            };
        }
        Ok(())
    }

    pub fn pending_steps<'s>(&self, steps: &[&'s Step], side: Side) -> Vec<&'s Step> {
        steps.iter().copied().filter(|step| step.changes(side) && !self.is_blocked(&step.path)).collect()
    }

    pub fn is_blocked(&self, path: &str) -> bool {
        tree::ancestors(path).any(|path| self.blocked.contains(path))
    }

    /// Fails only if the whole round should.
    pub fn record(&mut self, path: &str, result: Result<()>) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        self.blocked.insert(path.into());
        let not_empty = failure::reason(&error) == sandtree_client::ErrorReason::FolderNotEmpty
            || error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|e| e.kind() == std::io::ErrorKind::DirectoryNotEmpty);
        if not_empty {
            // Something in it is new, or has a problem of its own.
            self.stale.insert(path.into());
            return Ok(());
        }
        super::record_unless_fatal(self.problems, "can't sync", path, error)
    }

    pub fn mark_stale(&mut self, path: &str) {
        self.blocked.insert(path.into());
        self.stale.insert(path.into());
    }

    /// A program wrote to `path` as it was replaced or removed, or still has it open, and that version is now `copy`.
    pub fn note_kept(&mut self, path: &str, side: Side, copy: String) {
        self.kept.push(format!("conflict {path}: it was being written; the {} version is kept as {copy}", whose(side)));
        self.stale.insert(copy);
    }

    /// The scan copied only the files that had changed.
    async fn fetch_contents(&mut self, steps: &[&Step]) -> Result<()> {
        fn needed(step: &Step) -> Option<&str> {
            let writes = |side| step.changes(side) && !(side == Side::Remote && step.changes_only_mode(side));
            step.want.as_ref()?.hash().filter(|_| writes(Side::Local) || writes(Side::Remote))
        }
        let (pair, contents, scan) = (self.pair, self.contents, self.scan);
        let missing: HashSet<_> = steps.iter().filter_map(|step| needed(step)).filter(|h| !contents.has(h)).collect();
        let mut sources = HashMap::new();
        // Local copies come last, and so win.
        for (side, found) in [(Side::Remote, &scan.remote), (Side::Local, &scan.local)] {
            let files = found.tree.iter().filter_map(|(path, entry)| Some((entry.hash()?, (side, path))));
            sources.extend(files.filter(|(hash, _)| missing.contains(hash)));
        }
        let sources: Vec<_> = sources.into_values().collect();
        let fetched = concurrently(&sources, |(side, path)| contents.add(pair, *side, path)).await;
        for ((side, path), fetched) in sources.into_iter().zip(fetched) {
            let (known, found) = match side {
                Side::Local => (&mut self.state.local, &scan.local),
                Side::Remote => (&mut self.state.remote, &scan.remote),
            };
            if fetched.as_deref().ok() != found.tree.get(path).and_then(Entry::hash) {
                known.remove(path);
            }
            if let Err(error) = fetched {
                super::record_unless_fatal(self.problems, "can't read", path, error)?;
            }
        }
        for step in steps.iter().filter(|step| needed(step).is_some_and(|hash| !contents.has(hash))) {
            self.mark_stale(&step.path);
        }
        Ok(())
    }

    /// Looks again at each folder that is about to change in the sandbox.
    async fn check_remote(&mut self, steps: &[&Step]) -> Result<()> {
        let scanned = &self.scan.remote.items;
        let folders = push::by_folder(steps);
        let pair = self.pair;
        let listings = concurrently(&folders, async |(folder, _)| {
            let existed = folder.is_empty() || scanned.get(*folder).is_some_and(Item::is_folder);
            if existed { listing::remote(pair, folder).await } else { Ok(listing::Listing::new()) }
        })
        .await;
        for ((folder, steps), listing) in folders.into_iter().zip(listings) {
            self.listings.remove(folder);
            for Step { path, .. } in steps {
                self.listings.remove(path);
                if !listing.as_ref().is_ok_and(|listing| listing.get(tree::split(path).1) == scanned.get(path)) {
                    self.mark_stale(path);
                }
            }
            if let Some(fatal) = listing.err().filter(super::is_fatal) {
                return Err(fatal);
            }
        }
        Ok(())
    }

    fn describe_changes(&self, plan: &Plan) -> Vec<String> {
        let mut lines = Vec::new();
        for step in plan.steps.iter().filter(|step| !self.is_blocked(&step.path)) {
            let slash = if step.want.iter().chain(&step.local).chain(&step.remote).next().is_some_and(Entry::is_folder)
            {
                "/"
            } else {
                ""
            };
            for (side, put, removed) in
                [(Side::Remote, "sent", "removed there"), (Side::Local, "received", "removed here")]
            {
                if step.changes(side) {
                    lines.push(format!("{} {}{slash}", if step.want.is_some() { put } else { removed }, step.path));
                }
            }
        }
        lines.extend(plan.conflicts.iter().filter_map(|conflict| match conflict {
            Conflict::BothChanged { path, loser, copy } => (!self.is_blocked(&copy.path)).then(|| {
                format!(
                    "conflict {path}: both sides changed it; the {} version is kept as {}",
                    whose(*loser),
                    copy.path
                )
            }),
            Conflict::Removed { path, by } => (!self.is_blocked(path)).then(|| {
                let (removed, changed) = if *by == Side::Local { ("here", "there") } else { ("there", "here") };
                format!("conflict {path}: removed {removed} but changed {changed}; it is kept")
            }),
        }));
        lines.iter().chain(&self.kept).map(|line| print::escape(line)).collect()
    }
}

fn whose(side: Side) -> &'static str {
    if side == Side::Local { "local" } else { "sandbox's" }
}
