//! Fetches the files that changed, and makes a patch of them.

use bytes::Bytes;
use sandtree_common::{Error, Result, bail, blocking};

use super::{
    format::{self, LINK_MODE, Version},
    shown,
    side::{Entry, Kind, PATHS_AT_ONCE, Side, Source, kind},
    walk::{self, Ancestry, Change, Purpose},
};

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The old and the new versions of all the files.
const MAX_TOTAL_BYTES: u64 = 256 << 20;
/// Work that is off the async threads can't be stopped, so it comes in parts of about this size.
const PART_BYTES: u64 = 4 << 20;

pub fn git_mode(entry: &Entry) -> u32 {
    match kind(entry) {
        Kind::Link => LINK_MODE,
        _ if entry.mode & 0o100 != 0 => 0o100_755,
        _ => 0o100_644,
    }
}

/// The size of the file that has to be fetched from one side.
fn wanted(change: &Change, side: usize) -> Option<u64> {
    let entry = change.entries[side].as_ref().filter(|entry| kind(entry) == Kind::File && !change.same_bytes);
    entry.map(|entry| entry.size)
}

fn bytes(change: &Change) -> u64 {
    (0..2).filter_map(|side| wanted(change, side)).sum()
}

fn check_sizes(changes: &[Change]) -> Result<()> {
    let advice = "name a smaller folder, remove large files, or list them in .gitignore before the first snapshot";
    for change in changes {
        if let Some(size) = wanted(change, 0).max(wanted(change, 1)).filter(|&size| size > MAX_FILE_BYTES) {
            let (path, most) = (shown(&change.path[1..]), MAX_FILE_BYTES >> 20);
            bail!(LimitReached, "{path} has {size} bytes, and a patch takes {most} MiB a file; {advice}");
        }
    }
    match changes.iter().map(bytes).sum::<u64>() {
        ..=MAX_TOTAL_BYTES => Ok(()),
        total => Err(Error::limit_reached(format!(
            "the changed files have {total} bytes, old and new, and a patch takes {} MiB; {advice}",
            MAX_TOTAL_BYTES >> 20
        ))),
    }
}

pub async fn patch<S: Source>(mut sides: [Side<S>; 2], ancestry: Ancestry, track_all: bool) -> Result<Vec<Bytes>> {
    let changes = walk::changes(&mut sides, ancestry, Purpose::Patch { track_all }).await?;
    check_sizes(&changes)?;
    let (mut changes, mut parts) = (changes.into_iter(), Vec::new());
    loop {
        let (mut part, mut size) = (Vec::new(), 0);
        while part.len() < PATHS_AT_ONCE
            && size < PART_BYTES
            && let Some(change) = changes.next()
        {
            size += bytes(&change);
            part.push(change);
        }
        if part.is_empty() {
            return Ok(parts);
        }
        let gather = |index: usize| {
            let side = &sides[index];
            side.gather(
                part.iter().filter_map(|change| Some((side.path(&change.path), wanted(change, index)?))).collect(),
            )
        };
        let contents = tokio::try_join!(gather(0), gather(1))?;
        parts.push(blocking(move || Result::<_>::Ok(write(&part, contents.into()))).await?);
    }
}

fn write(changes: &[Change], contents: [Vec<Bytes>; 2]) -> Bytes {
    let mut contents = contents.map(Vec::into_iter);
    let mut output = Vec::new();
    for change in changes {
        let [from, to] = [0, 1].map(|side| {
            let entry = change.entries[side].as_ref()?;
            let bytes = match kind(entry) {
                Kind::Link => entry.link_target.clone(),
                _ => wanted(change, side).and_then(|_| contents[side].next()).unwrap_or_default(),
            };
            Some(Version { mode: git_mode(entry), bytes })
        });
        format::write(&mut output, &change.path[1..], from.as_ref(), to.as_ref());
    }
    output.into()
}
