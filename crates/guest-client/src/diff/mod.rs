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

mod walk;

use std::{self, sync::Arc};

use bytes::Bytes;
pub use processes::{ProcessChange, changes as process_changes};
use sandtree_common::{Error, Reason, Result};
pub use side::kind;
use side::{Side, Source};
use walk::Purpose;
pub use walk::{Ancestry, Change};

use crate::link::Link;

pub struct Diff {
    /// What the changes' paths start from: the folder with its links resolved, and no `/` at its end.
    pub folder: Vec<u8>,
    pub files: Vec<Change>,
    pub processes: Vec<ProcessChange>,
}

/// With `processes`, it compares those too.
pub async fn compare(links: [Arc<Link>; 2], ancestry: Ancestry, folder: &str, processes: bool) -> Result<Diff> {
    let mut sides = locate(links.clone(), folder).await?;
    let files = walk::changes(&mut sides, ancestry, Purpose::List).await?;
    let processes = if processes { process_changes(&links).await? } else { Vec::new() };
    let [from, to] = sides;
    Ok(Diff { folder: to.root.or(from.root).unwrap_or_default(), files, processes })
}

/// The whole patch, in parts. So a failure never leaves a client with half of one, and a slow client holds no guest.
pub async fn make_patch(links: [Arc<Link>; 2], ancestry: Ancestry, path: &str, track_all: bool) -> Result<Vec<Bytes>> {
    patch::patch(locate(links, path).await?, ancestry, track_all).await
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

/// A guest's path, for a message.
fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(path))
}
