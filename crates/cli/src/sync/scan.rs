//! Walks both sides together, so that what either side ignores is never entered on the other.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs, io,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use sandtree_client::ErrorReason;
use sandtree_files::rules::{MAX_RULES_BYTES, Rules};

use super::{
    FolderPair, Problems, concurrently,
    contents::{self, Contents},
    limits::MAX_ENTRIES,
    listing::{self, Item, Listing},
    state::{Hashes, Stamp, State, now_seconds},
    tree::{self, Entry, Side, Tree},
};
use crate::failure;

const MAX_DEPTH: usize = 100;
/// Longer than a tick of the guest's clock. A write after this pause has a later time than the one that was listed.
const TICK: Duration = Duration::from_millis(20);
/// A local file system's times can be this coarse, so a younger stamp doesn't vouch for the content.
const SETTLED_AFTER_SECONDS: u64 = 2;

/// The sandbox's listings by folder. While watching, those that no event has touched are used again.
pub type Listings = BTreeMap<String, Listing>;

#[derive(Default)]
pub struct ScannedSide {
    pub tree: Tree,
    /// By path, as they were listed.
    pub items: BTreeMap<String, Item>,
    pub hashes: Hashes,
}

#[derive(Default)]
pub struct Scan {
    pub local: ScannedSide,
    pub remote: ScannedSide,
    /// Each local folder that was entered, as it was just before.
    pub folders: Vec<(String, Stamp)>,
    /// Whether something was too fresh to trust, or changed as it was read.
    pub unsettled: bool,
}

/// A folder to enter, on the sides that have it.
struct Visit {
    folder: String,
    /// These pairs are local, then remote.
    on: [bool; 2],
    /// Those of the folder above, or for the root its own.
    rules: Rules,
}

struct Entered {
    stamp: Option<Stamp>,
    listings: [Listing; 2],
    rules: Rules,
}

pub struct Scanner<'a> {
    pub pair: &'a FolderPair,
    /// Those of the root.
    pub rules: &'a Rules,
    pub state: &'a State,
    pub contents: &'a Contents,
    pub listings: &'a mut Listings,
    pub problems: &'a mut Problems,
}

impl Scanner<'_> {
    pub async fn scan(mut self) -> Result<Scan> {
        let mut scan = Scan::default();
        self.walk(&mut scan).await?;
        tokio::time::sleep(TICK).await;
        self.hash(&mut scan, Side::Local).await?;
        self.hash(&mut scan, Side::Remote).await?;
        Ok(scan)
    }

    async fn walk(&mut self, scan: &mut Scan) -> Result<()> {
        let mut visits = vec![Visit { folder: String::new(), on: [true, true], rules: self.rules.clone() }];
        while !visits.is_empty() {
            // In batches, so that the limit is checked before much more than it is in memory.
            let batch = visits.split_off(visits.len().saturating_sub(4 * super::CALLS_AT_ONCE));
            let entered = concurrently(&batch, |visit| self.enter(visit)).await;
            for (visit, entered) in batch.into_iter().zip(entered) {
                match entered {
                    Ok(entered) => self.record(scan, visit, entered, &mut visits),
                    Err(error) if visit.folder.is_empty() => return Err(error),
                    Err(error) => self.skip_unreadable(scan, &visit.folder, error)?,
                }
            }
            let entries = scan.local.items.len().max(scan.remote.items.len());
            ensure!(entries <= MAX_ENTRIES, "there are more than {MAX_ENTRIES} files; list some in .gitignore");
        }
        Ok(())
    }

    async fn enter(&self, visit: &Visit) -> Result<Entered> {
        let Visit { folder, on: [on_local, on_remote], rules } = visit;
        ensure!(tree::ancestors(folder).count() < MAX_DEPTH, "it is {MAX_DEPTH} folders deep");
        let path = self.pair.local.join(folder);
        let stamp = on_local.then(|| fs::metadata(&path)).transpose()?.map(|metadata| Stamp::from(&metadata));
        let local = if *on_local { listing::local(&path)? } else { Listing::new() };
        let remote = match self.listings.get(folder) {
            _ if !on_remote => Listing::new(),
            Some(known) => known.clone(),
            None => listing::remote(self.pair, folder).await?,
        };

        let mut rules = rules.descend(Path::new(tree::split(folder).1))?;
        if let Some(Item::File { stamp, .. }) = remote.get(".gitignore") {
            let (path, ours) = (tree::join(folder, ".gitignore"), rules.own_text().as_bytes());
            let text = if self.state.remote.get(&path) == Some(&(*stamp, contents::hash(ours))) {
                ours.to_vec()
            } else {
                let files = self.pair.files.clone().limit_bytes(MAX_RULES_BYTES);
                files.read(&self.pair.remote_path(&path)).await.context("can't read its .gitignore")?
            };
            rules.add_from_sandbox(&String::from_utf8_lossy(&text))?;
        }
        Ok(Entered { stamp, listings: [local, remote], rules })
    }

    fn record(&mut self, scan: &mut Scan, visit: Visit, entered: Entered, visits: &mut Vec<Visit>) {
        let Entered { stamp, listings: [local, remote], rules } = entered;
        for name in local.keys().chain(remote.keys()).collect::<BTreeSet<_>>() {
            let (path, items) = (tree::join(&visit.folder, name), [local.get(name), remote.get(name)]);
            let ignored = |item: &&Item| rules.ignore(name.as_ref(), item.is_folder());
            let mut skipped = name.starts_with(".sandtree-")
                || self.pair.local.join(&path) == self.pair.home
                || items.iter().flatten().any(ignored);
            for item in items.iter().flatten() {
                if let (Item::Unsupported { why }, false) = (item, skipped) {
                    self.problems.push(format!("left out {path}: {why}"));
                }
                skipped |= matches!(item, Item::Special | Item::Unsupported { .. });
            }
            for (found, item) in [&mut scan.local, &mut scan.remote].into_iter().zip(items) {
                let Some(item) = item else { continue };
                let entry = match item {
                    Item::Folder { mode } if !skipped => Entry::Folder { mode: *mode },
                    Item::Link { target } if !skipped => Entry::Link { target: target.clone() },
                    // A file too, until it has been hashed.
                    _ => Entry::Skipped,
                };
                found.tree.insert(path.clone(), entry);
                found.items.insert(path.clone(), if skipped { Item::Special } else { item.clone() });
            }
            let on = items.map(|item| item.is_some_and(Item::is_folder));
            if !skipped && on.contains(&true) {
                visits.push(Visit { folder: path, on, rules: rules.clone() });
            }
        }
        if let Some(stamp) = stamp {
            scan.unsettled |= !is_settled(stamp);
            scan.folders.push((visit.folder.clone(), stamp));
        }
        if visit.on[1] {
            self.listings.insert(visit.folder, remote);
        }
    }

    async fn hash(&mut self, scan: &mut Scan, side: Side) -> Result<()> {
        let (found, known) = match side {
            Side::Local => (&mut scan.local, &self.state.local),
            Side::Remote => (&mut scan.remote, &self.state.remote),
        };
        let stamp_of = |path: &String| match found.items.get(path) {
            Some(Item::File { stamp, .. }) => Some(*stamp),
            _ => None,
        };
        // Two files in the sandbox can have one stamp, and moving their folders keeps it. So a stamp that left one path
        // proves nothing at another.
        let moved: HashSet<_> = known
            .iter()
            .filter(|(path, (stamp, _))| stamp_of(path) != Some(*stamp))
            .map(|(_, (stamp, _))| *stamp)
            .collect();
        let files: Vec<_> = found
            .items
            .iter()
            .filter_map(|(path, item)| match item {
                Item::File { mode, stamp } => {
                    Some((path.clone(), *mode, *stamp, side == Side::Remote || is_settled(*stamp)))
                }
                _ => None,
            })
            .collect();
        let (pair, contents) = (self.pair, self.contents);
        let hashes = concurrently(&files, async |(path, _, stamp, _)| match known.get(path) {
            Some((known, hash)) if known == stamp && !moved.contains(stamp) => Ok(hash.clone()),
            _ => contents.add(pair, side, path).await,
        })
        .await;

        let mut failures = Vec::new();
        for ((path, mode, stamp, settled), hash) in files.into_iter().zip(hashes) {
            match hash {
                Ok(hash) => {
                    if settled {
                        found.hashes.insert(path.clone(), (stamp, hash.clone()));
                    }
                    scan.unsettled |= !settled;
                    found.tree.insert(path, Entry::File { mode, hash });
                }
                Err(error) => failures.push((path, error)),
            }
        }
        failures.into_iter().try_for_each(|(path, error)| self.skip_unreadable(scan, &path, error))
    }

    /// What can't be read must not look removed.
    fn skip_unreadable(&mut self, scan: &mut Scan, path: &str, error: anyhow::Error) -> Result<()> {
        for found in [&mut scan.local, &mut scan.remote] {
            found.tree.entry(path.into()).and_modify(|entry| *entry = Entry::Skipped);
        }
        let vanished = failure::reason(&error) == ErrorReason::FileNotFound
            || error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
        if vanished {
            scan.unsettled = true;
            self.listings.remove(tree::split(path).0);
            return Ok(());
        }
        super::record_unless_fatal(self.problems, "left out", path, error)
    }
}

fn is_settled(stamp: Stamp) -> bool {
    u64::try_from(stamp.changed.0).is_ok_and(|changed| now_seconds().abs_diff(changed) > SETTLED_AFTER_SECONDS)
}
