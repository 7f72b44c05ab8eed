//! Keeps the local files that sync replaces or removes, for a week.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use nix::{errno::Errno, fcntl::renameat};
use sandtree_client::LocalFolder;
use sandtree_files::swap::Displaced;

use super::{
    plan::Step,
    state::now_seconds,
    tree::{Entry, Side},
};

const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
const HOUR_SECONDS: u64 = 3600;

/// Each folder in it is named for the time at which it was made.
pub struct Trash {
    folder: PathBuf,
    /// The present round's folder, once it has one.
    round: Option<PathBuf>,
    /// The hash of each file that this process has written. A watch would fill the disk with every version of a file
    /// that the sandbox keeps changing, so of these it keeps one an hour.
    received: HashMap<String, String>,
}

impl Trash {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, round: None, received: HashMap::new() }
    }

    pub fn note_received(&mut self, path: &str, hash: &str) {
        self.received.insert(path.into(), hash.into());
    }

    /// What is replaced next may be the only copy, as after a rollback.
    pub fn forget_received(&mut self) {
        self.received.clear();
    }

    /// Gives the folder that holds the round's files, if there are any.
    pub fn end_round(&mut self) -> Option<PathBuf> {
        self.round.take()
    }

    /// Takes the file that `step` has displaced, in the folder `from` below `root`. After a failure it is still there.
    pub fn put(&mut self, root: &LocalFolder, from: &OwnedFd, old: &Displaced, step: &Step) -> io::Result<()> {
        let received = self.received.remove(&step.path);
        let folder = if received.as_deref() == step.local.as_ref().and_then(Entry::hash) && !step.removes(Side::Local) {
            self.folder.join((now_seconds() / HOUR_SECONDS * HOUR_SECONDS).to_string())
        } else {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let name = format!("{}.{:06}", now.as_secs(), now.subsec_micros());
            self.round.get_or_insert_with(|| self.folder.join(name)).clone()
        };
        fs::create_dir_all(&folder)?;
        let (trash, path) = (LocalFolder::open(&folder)?, Path::new(&step.path));
        let (to, name) = trash.parent(path, true)?;
        match renameat(from, old.temporary.as_os_str(), &to, name) {
            Err(Errno::EXDEV) => {}
            moved => return Ok(moved?),
        }
        let displaced = path.with_file_name(&old.temporary);
        let (mut file, copy): (File, _) = (root.open_file(&displaced)?, trash.begin_file(path)?);
        io::copy(&mut file, &mut copy.file())?;
        copy.file().sync_data()?;
        copy.persist(file.metadata()?.mode())?;
        root.remove_file(&displaced)
    }
}

/// Of every pair, since most are never synced again once their sandbox has gone.
pub fn empty_old(home: &Path) {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    for round in entries(home.join("sync")).flat_map(|pair| entries(pair.path().join("trash"))) {
        let made = round.path().file_stem().and_then(|name| name.to_str()?.parse::<u64>().ok());
        if made.is_some_and(|made| now_seconds().saturating_sub(made) > KEPT_FOR.as_secs() + HOUR_SECONDS) {
            let _ = fs::remove_dir_all(round.path());
        }
    }
}
