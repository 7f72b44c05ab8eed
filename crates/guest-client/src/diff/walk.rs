//! Goes down both snapshots at once, many folders to a request, and finds the files that differ.

use std::time::SystemTime;

use bytes::Bytes;
use sandtree_common::{Error, Result, blocking};

use super::{
    rules::{self, Rules},
    side::{Entry, HASH_BYTES, Kind, Listing, PATHS_AT_ONCE, Side, Source, kind},
};

/// What lets two files be called equal without reading them.
#[derive(Clone, Copy)]
pub struct Ancestry {
    pub same_image: bool,
    /// When the snapshots' last common ancestor was taken.
    pub diverged: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    List,
    /// Only what git would track: no folders, owners or special files, and nothing that is ignored.
    Patch {
        /// Every file of the first snapshot counts as tracked.
        track_all: bool,
    },
}

pub struct Change {
    /// Below the folder that is compared; starts with `/`.
    pub path: Vec<u8>,
    /// Before and after.
    pub entries: [Option<Entry>; 2],
    /// Both are files, and known to have the same bytes.
    pub same_bytes: bool,
}

struct Folder {
    path: Vec<u8>,
    present: [bool; 2],
    rules: [Rules; 2],
}

struct Walk {
    ancestry: Ancestry,
    purpose: Purpose,
    waiting: Vec<Folder>,
    changes: Vec<Change>,
    /// Files of one size, whose hashes must decide.
    doubtful: Vec<Change>,
}

/// Sorted by path.
pub async fn changes<S: Source>(sides: &mut [Side<S>; 2], ancestry: Ancestry, purpose: Purpose) -> Result<Vec<Change>> {
    let (mut readers, roots) = (<[rules::Reader; 2]>::default(), sides.each_ref().map(|side| side.root.clone()));
    let mut top =
        Folder { path: Vec::new(), present: roots.each_ref().map(Option::is_some), rules: Default::default() };
    if purpose != Purpose::List {
        for (index, side) in sides.iter_mut().enumerate() {
            let root = roots[index].as_deref().or(roots[1 - index].as_deref()).unwrap_or_default();
            top.rules[index] = readers[index].above(side, root).await?;
        }
    }
    let mut walk = Walk { ancestry, purpose, waiting: vec![top], changes: Vec::new(), doubtful: Vec::new() };
    while !walk.waiting.is_empty() {
        let mut folders = walk.waiting.split_off(walk.waiting.len().saturating_sub(PATHS_AT_ONCE));
        let [from, to] = sides;
        let listings: [_; 2] = tokio::try_join!(scan(from, 0, &folders), scan(to, 1, &folders))?.into();
        if purpose != Purpose::List {
            for (index, side) in sides.iter_mut().enumerate() {
                let mut entered = Vec::new();
                for (folder, listing) in folders.iter_mut().zip(&listings[index]) {
                    entered.push((side.path(&folder.path), listing, &mut folder.rules[index]));
                }
                readers[index].enter(side, entered).await?;
            }
        }
        walk = blocking(move || {
            let [from, to] = listings;
            for (folder, listings) in folders.iter().zip(from.into_iter().zip(to)) {
                walk.compare_folder(folder, listings);
            }
            Ok::<_, Error>(walk)
        })
        .await?;
    }
    walk.settle_doubts(sides).await?;
    blocking(move || {
        walk.changes.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        Ok::<_, Error>(walk.changes)
    })
    .await
}

/// A folder that this side doesn't have is empty.
async fn scan<S: Source>(side: &mut Side<S>, index: usize, folders: &[Folder]) -> Result<Vec<Listing>> {
    let paths = folders.iter().filter(|folder| folder.present[index]).map(|folder| side.path(&folder.path)).collect();
    let mut listings = side.scan(paths).await?.into_iter();
    let found = folders.iter().map(|folder| folder.present[index].then(|| listings.next()).flatten());
    Ok(found.map(Option::unwrap_or_default).collect())
}

impl Ancestry {
    /// The same file or folder of the same image, with nothing written in it.
    fn untouched(self, from: &Entry, to: &Entry) -> bool {
        self.same_image && !from.written && !to.written && from.inode == to.inode
    }

    /// The same file on the disk. A later ctime proves nothing: two forks can use one inode in one tick of the clock.
    fn inherited(self, from: &Entry, to: &Entry) -> bool {
        let changed = from.change_time.and_then(|time| SystemTime::try_from(time).ok());
        from.written
            && to.written
            && (from.inode, from.change_time) == (to.inode, to.change_time)
            && changed.zip(self.diverged).is_some_and(|(changed, diverged)| changed < diverged)
    }
}

impl Purpose {
    /// Whether all but a file's bytes is equal.
    fn looks_equal(self, from: &Entry, to: &Entry) -> bool {
        from.link_target == to.link_target
            && match self {
                Self::List => (from.mode, from.uid, from.gid, from.device) == (to.mode, to.uid, to.gid, to.device),
                Self::Patch { .. } => super::patch::git_mode(from) == super::patch::git_mode(to),
            }
    }
}

impl Walk {
    fn compare_folder(&mut self, folder: &Folder, (from, mut to): (Listing, Listing)) {
        for (name, entry) in from {
            self.compare(folder, &name, [Some(entry), to.remove(&name)]);
        }
        for (name, entry) in to {
            self.compare(folder, &name, [None, Some(entry)]);
        }
    }

    fn compare(&mut self, folder: &Folder, name: &[u8], mut entries: [Option<Entry>; 2]) {
        if matches!(&entries, [Some(from), Some(to)] if self.ancestry.untouched(from, to)) {
            return;
        }
        let path = [&folder.path[..], b"/", name].concat();
        let is_folder = |entry: &Entry| kind(entry) == Kind::Folder;
        let for_patch = self.purpose != Purpose::List;
        if let Purpose::Patch { track_all } = self.purpose {
            let stays = |entry: &&Entry| !rules::leave_out(&folder.rules, name, &entries, entry, track_all);
            entries = entries.each_ref().map(|entry| entry.as_ref().filter(stays).cloned());
        }
        let present = entries.each_ref().map(|entry| entry.as_ref().is_some_and(is_folder));
        if present.contains(&true) {
            let rules =
                folder.rules.each_ref().map(|rules| if for_patch { rules.below(name) } else { Rules::default() });
            self.waiting.push(Folder { path: path.clone(), present, rules });
        }
        if for_patch {
            entries = entries.map(|entry| entry.filter(|entry| matches!(kind(entry), Kind::File | Kind::Link)));
        }
        let [Some(from), Some(to)] = &entries else {
            if entries.iter().any(Option::is_some) {
                self.changes.push(Change { path, entries, same_bytes: false });
            }
            return;
        };
        let looks_equal = self.purpose.looks_equal(from, to);
        let files = kind(from) == Kind::File && kind(to) == Kind::File;
        let same_size = files && from.size == to.size;
        let same_bytes = same_size && (from.size == 0 || self.ancestry.inherited(from, to));
        let change = Change { path, entries, same_bytes };
        // For a new mode alone, a patch must not carry the file.
        if same_size && !same_bytes && (looks_equal || for_patch) {
            self.doubtful.push(change);
        } else if !looks_equal || (files && !same_bytes) {
            self.changes.push(change);
        }
    }

    async fn settle_doubts<S: Source>(&mut self, [from, to]: &[Side<S>; 2]) -> Result<()> {
        let secret = Bytes::copy_from_slice(&rand::random::<[u8; 192]>());
        while !self.doubtful.is_empty() {
            let files = self.doubtful.split_off(self.doubtful.len().saturating_sub(PATHS_AT_ONCE));
            let paths = |side: &Side<S>| files.iter().map(|file| side.path(&file.path)).collect();
            let hashes = tokio::try_join!(from.hash(paths(from), secret.clone()), to.hash(paths(to), secret.clone()))?;
            let hashes = hashes.0.chunks(HASH_BYTES).zip(hashes.1.chunks(HASH_BYTES));
            for (mut file, (before, after)) in files.into_iter().zip(hashes) {
                file.same_bytes = before == after;
                let looks_equal = matches!(&file.entries, [Some(from), Some(to)] if self.purpose.looks_equal(from, to));
                if !(file.same_bytes && looks_equal) {
                    self.changes.push(file);
                }
            }
        }
        Ok(())
    }
}
