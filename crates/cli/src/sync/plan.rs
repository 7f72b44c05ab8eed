//! The three-way merge. It is pure: it sees three trees, and touches nothing.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use sandtree_files::swap::conflict_name;

use super::tree::{self, Entry, Side, Tree};

/// What one path is on each side, and what it should become on both.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub path: String,
    pub local: Option<Entry>,
    pub remote: Option<Entry>,
    pub want: Option<Entry>,
}

impl Step {
    pub fn has(&self, side: Side) -> Option<&Entry> {
        match side {
            Side::Local => self.local.as_ref(),
            Side::Remote => self.remote.as_ref(),
        }
    }

    pub fn changes(&self, side: Side) -> bool {
        self.has(side) != self.want.as_ref()
    }

    /// Whether what this side has must go first, because a rename can't replace it.
    pub fn removes(&self, side: Side) -> bool {
        self.has(side).is_some_and(|has| self.want.as_ref().is_none_or(|want| want.is_folder() != has.is_folder()))
    }

    pub fn changes_only_mode(&self, side: Side) -> bool {
        self.changes(side) && self.has(side).zip(self.want.as_ref()).is_some_and(|(has, want)| has.same_content(want))
    }

    pub fn changes_content(&self, side: Side) -> bool {
        self.changes(side) && !self.changes_only_mode(side)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Conflict {
    /// One side's version loses the name. Its `copy` must exist on both sides before `path` is touched.
    BothChanged { path: String, loser: Side, copy: Step },
    /// One side removed what the other changed, and the change wins.
    Removed { path: String, by: Side },
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Sorted by path, so each folder comes before what is in it.
    pub steps: Vec<Step>,
    pub conflicts: Vec<Conflict>,
}

impl Plan {
    pub fn step(&self, path: &str) -> Option<&Step> {
        self.steps.binary_search_by(|step| step.path.as_str().cmp(path)).ok().map(|place| &self.steps[place])
    }
}

/// What stays in a folder.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Remaining {
    Nothing,
    OnlySkipped,
    Something,
}

struct Planner<'a> {
    base: &'a Tree,
    local: &'a Tree,
    remote: &'a Tree,
    children: BTreeMap<&'a str, BTreeSet<&'a str>>,
    copies: HashSet<String>,
    plan: Plan,
}

/// `base` is what both sides held when they last agreed. With an empty one, nothing is removed or overwritten.
pub fn plan(base: &Tree, local: &Tree, remote: &Tree) -> Plan {
    let mut children = BTreeMap::<_, BTreeSet<_>>::new();
    for path in [base, local, remote].into_iter().flat_map(Tree::keys) {
        children.entry(tree::split(path).0).or_default().insert(path.as_str());
    }
    let mut planner = Planner { base, local, remote, children, copies: HashSet::new(), plan: Plan::default() };
    planner.folder("");
    planner.plan.steps.sort_by(|a, b| a.path.cmp(&b.path));
    planner.plan
}

/// Whether a side has lost all of its files, as one that was wiped or replaced has. Moved files are not lost.
pub fn is_wiped(base: &Tree, side: &Tree) -> bool {
    let hashes: HashSet<_> = side.values().filter_map(Entry::hash).collect();
    let lost = |path: &str, hash: &str| {
        !side.contains_key(path)
            && !hashes.contains(hash)
            && !tree::ancestors(path).any(|at| side.get(at) == Some(&Entry::Skipped))
    };
    let files = || base.iter().filter_map(|(path, entry)| Some((path, entry.hash()?)));
    // Removing the only file is just a removal.
    files().count() > 1 && files().all(|(path, hash)| lost(path, hash))
}

/// The value that changed, or `None` if both did.
fn three_way<T: PartialEq>(base: T, local: T, remote: T) -> Option<T> {
    if local == remote || remote == base { Some(local) } else { (local == base).then_some(remote) }
}

impl Planner<'_> {
    fn folder(&mut self, path: &str) -> Remaining {
        let children = self.children.remove(path).unwrap_or_default();
        children.into_iter().map(|child| self.merge(child)).max().unwrap_or(Remaining::Nothing)
    }

    fn merge(&mut self, path: &str) -> Remaining {
        let (base, local, remote) = (self.base.get(path), self.local.get(path), self.remote.get(path));
        if [local, remote].contains(&Some(&Entry::Skipped)) {
            return Remaining::OnlySkipped;
        }
        let inside = self.folder(path);
        let mut want = match three_way(base, local, remote) {
            Some(want) => want.cloned(),
            None => self.resolve(path, base, local, remote),
        };
        let folder = [local, remote].into_iter().flatten().find(|entry| entry.is_folder());
        if inside != Remaining::Nothing && !want.as_ref().is_some_and(Entry::is_folder) {
            match want {
                // The folder lingers around its ignored files, and doesn't come back on the side that removed it.
                None if inside == Remaining::OnlySkipped => return inside,
                None => {}
                Some(file) => self.set_aside(path, if local == folder { Side::Remote } else { Side::Local }, file),
            }
            want = folder.cloned();
        }
        let remaining = if want.is_some() { Remaining::Something } else { Remaining::Nothing };
        if local != want.as_ref() || remote != want.as_ref() || base != want.as_ref() {
            self.plan.steps.push(Step { path: path.into(), local: local.cloned(), remote: remote.cloned(), want });
        }
        remaining
    }

    /// Both sides changed the path, in different ways.
    fn resolve(
        &mut self,
        path: &str,
        base: Option<&Entry>,
        local: Option<&Entry>,
        remote: Option<&Entry>,
    ) -> Option<Entry> {
        let (Some(local), Some(remote)) = (local, remote) else {
            let by = if local.is_none() { Side::Local } else { Side::Remote };
            self.plan.conflicts.push(Conflict::Removed { path: path.into(), by });
            return local.or(remote).cloned();
        };
        // An edit on one side and a chmod on the other are no conflict.
        if let (Entry::File { mode, hash }, Entry::File { mode: remote_mode, hash: remote_hash }) = (local, remote)
            && let Some(Some(hash)) = three_way(base.and_then(Entry::hash), Some(hash), Some(remote_hash))
        {
            let merged = three_way(base.and_then(Entry::mode), Some(*mode), Some(*remote_mode));
            return Some(Entry::File { mode: merged.flatten().unwrap_or(*mode), hash: hash.into() });
        }
        match (local.is_folder(), remote.is_folder()) {
            (true, true) => {}
            (false, true) => {
                self.set_aside(path, Side::Local, local.clone());
                return Some(remote.clone());
            }
            (_, false) => self.set_aside(path, Side::Remote, remote.clone()),
        }
        Some(local.clone())
    }

    fn set_aside(&mut self, path: &str, loser: Side, entry: Entry) {
        let (folder, name) = tree::split(path);
        for number in 1.. {
            let copy = tree::join(folder, &conflict_name(name, number));
            let (local, remote) = (self.local.get(&copy).cloned(), self.remote.get(&copy).cloned());
            // A round that was cut short, or that can't replace `path`, may have made this very copy already.
            let made = local.as_ref() == Some(&entry) && local == remote;
            let free = local.is_none() && remote.is_none() && !self.base.contains_key(&copy);
            if (made || free) && self.copies.insert(copy.clone()) {
                let copy = Step { path: copy, local, remote, want: Some(entry) };
                return self.plan.conflicts.push(Conflict::BothChanged { path: path.into(), loser, copy });
            }
        }
    }
}

#[cfg(test)]
mod tests;
