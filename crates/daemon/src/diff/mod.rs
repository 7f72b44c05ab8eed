//! What differs between two snapshots, worked out from what their agents say. All of that is hostile input.
//!
//! ```text
//! side (one agent's checked answers) ─▶ walk (both, folder by folder) ─▶ changes ─▶ patch ─▶ format
//!                                         └─ rules (.gitignore, and git's index)
//! ```
//!
//! The walk enters a folder only if one of the snapshots has written below it, so it never costs the image's size.

mod format;
mod index;
mod patch;
mod processes;
mod rules;
mod side;
#[cfg(test)]
mod tests;
pub mod unpinned;
mod walk;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
pub use processes::ProcessChange;
use sandtree_store::{Pin, Snapshot, Store};
pub use side::kind;
use tokio::sync::Semaphore;
pub use walk::Change;

use self::{
    side::{Side, Source},
    walk::{Likeness, Purpose},
};
use crate::{
    engine::Engine,
    error::{Error, Reason, Result},
    guest::Link,
    inspectors::{Inspector, Inspectors},
};

const TIME_LIMIT: Duration = Duration::from_secs(600);
/// Each may take some hundreds of MiB of memory, and a core.
static TURNS: Semaphore = Semaphore::const_new(2);

pub struct Diff {
    /// What the changes' paths start from: the folder with its links resolved, and no `/` at its end.
    pub folder: Vec<u8>,
    pub files: Vec<Change>,
    pub processes: Vec<ProcessChange>,
}

/// With no `folder`, compares all files and the processes.
pub async fn diff(engine: &Engine, inspectors: &Arc<Inspectors>, pins: [Pin; 2], folder: Option<&str>) -> Result<Diff> {
    let _turn = TURNS.acquire().await;
    let pair = Pair::open(engine, inspectors, pins).await?;
    pair.in_time(async {
        let mut sides = locate(pair.links(), &pair.resolve(folder.unwrap_or("/"))?).await?;
        let files = walk::changes(&mut sides, pair.likeness, Purpose::List).await?;
        let knows_processes = folder.is_none() && pair.inspectors.iter().all(|inspector| !inspector.cold);
        let processes = if knows_processes { processes::changes(&pair.links()).await? } else { Vec::new() };
        let [from, to] = sides;
        Ok(Diff { folder: to.root.or(from.root).unwrap_or_default(), files, processes })
    })
    .await
}

/// The whole patch, in parts. So a failure never leaves a client with half of one, and a slow client holds no VM.
pub async fn patch(
    engine: &Engine,
    inspectors: &Arc<Inspectors>,
    pins: [Pin; 2],
    folder: &str,
    track_all: bool,
) -> Result<Vec<Bytes>> {
    let _turn = TURNS.acquire().await;
    let pair = Pair::open(engine, inspectors, pins).await?;
    pair.in_time(async {
        patch::patch(locate(pair.links(), &pair.resolve(folder)?).await?, pair.likeness, track_all).await
    })
    .await
}

struct Pair {
    inspectors: [Arc<Inspector>; 2],
    likeness: Likeness,
}

impl Pair {
    async fn open(engine: &Engine, inspectors: &Arc<Inspectors>, [from, to]: [Pin; 2]) -> Result<Self> {
        let snapshots = (from.snapshot().clone(), to.snapshot().clone());
        let parted = engine.with_store(move |store| parted(store, snapshots.0, snapshots.1)).await?;
        let (from, to) = tokio::try_join!(inspectors.open(from), inspectors.open(to))?;
        let likeness = Likeness { same_image: from.profile.image == to.profile.image, parted };
        Ok(Self { inspectors: [from, to], likeness })
    }

    fn links(&self) -> [Arc<Link>; 2] {
        self.inspectors.each_ref().map(|inspector| inspector.link.clone())
    }

    fn resolve(&self, folder: &str) -> Result<String> {
        self.inspectors[1].profile.defaults.resolve(folder)
    }

    /// A guest could otherwise keep its turn for ever, by answering a byte at a time.
    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            () = self.inspectors[1].link.patience(TIME_LIMIT) => {
                Err(Error::new(Reason::GuestUnresponsive, "the comparison took too long; compare a smaller folder"))
            }
        }
    }
}

/// When the last common ancestor that is still there was taken.
fn parted(store: &Store, mut one: Snapshot, mut other: Snapshot) -> sandtree_store::Result<Option<SystemTime>> {
    while one.id != other.id {
        let younger = if one.seq > other.seq { &mut one } else { &mut other };
        let Some(parent) = younger.parent.take() else { return Ok(None) };
        *younger = match store.snapshot(&parent) {
            Err(sandtree_store::Error::NotFound { .. }) => return Ok(None),
            parent => parent?,
        };
    }
    Ok(Some(one.created))
}

/// The folder has to be in only one of the snapshots.
async fn locate<S: Source>([from, to]: [S; 2], folder: &str) -> Result<[Side<S>; 2]> {
    let roots = tokio::join!(side::locate(&from, folder), side::locate(&to, folder));
    let is_absent = |error: &Error| matches!(error.reason, Reason::FileNotFound | Reason::NotAFolder);
    let (from_root, to_root) = match roots {
        (Ok(from), Ok(to)) => (Some(from), Some(to)),
        (Err(error), Ok(to)) if is_absent(&error) => (None, Some(to)),
        (Ok(from), Err(error)) if is_absent(&error) => (Some(from), None),
        (Err(error), Err(other)) if is_absent(&other) && !is_absent(&error) => return Err(error),
        (_, Err(error)) | (Err(error), _) => return Err(error),
    };
    Ok([Side::new(from, from_root), Side::new(to, to_root)])
}

fn limit_reached(message: impl Into<String>) -> Error {
    Error::new(Reason::LimitReached, message)
}

/// A guest's path, for a message.
fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(path))
}
