//! One snapshot's part in a comparison: asks its agent, and checks and limits the answers.

use std::{collections::BTreeMap, sync::Arc};

use bytes::{Bytes, BytesMut};
use prost::Message;
use sandtree_common::{Error, Result, bail, blocking, limits};
pub use sandtree_proto::v1::FileKind as Kind;

use super::shown;
pub use crate::wire::survey::Entry;
use crate::{
    errors::unexpected,
    files::FileCall,
    link::Link,
    wire::{Survey, file_work, survey},
};

/// This many of the longest paths fill half a frame.
pub const PATHS_AT_ONCE: usize = 512;
pub const HASH_BYTES: usize = 16;
const MAX_ENTRIES: usize = 1_000_000;
/// The entries as they are sent, and their paths.
const MAX_LISTING_BYTES: usize = 192 << 20;

pub type Listing = BTreeMap<Bytes, Entry>;

pub trait Source: Sync {
    /// A survey's output. It stops early once that is longer than `limit`.
    fn ask(&self, path: &str, survey: Survey, limit: usize) -> impl Future<Output = Result<Bytes>> + Send;
}

impl Source for Arc<Link> {
    async fn ask(&self, path: &str, survey: Survey, limit: usize) -> Result<Bytes> {
        let mut call = FileCall::start(self.clone(), "0".into(), path.into(), file_work::Kind::Survey(survey));
        let mut output = BytesMut::new();
        while output.len() <= limit
            && let Some(data) = call.read().await?
        {
            output.extend_from_slice(&data);
        }
        Ok(output.freeze())
    }
}

pub fn kind(entry: &Entry) -> Kind {
    match entry.mode & 0o170_000 {
        0o100_000 => Kind::File,
        0o040_000 => Kind::Folder,
        0o120_000 => Kind::Link,
        _ => Kind::Other,
    }
}

fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// The folder's path with its links resolved, and no `/` at its end.
pub async fn locate(source: &impl Source, folder: &str) -> Result<Vec<u8>> {
    let survey = Survey { paths: Vec::new(), kind: Some(survey::Kind::Locate(survey::Locate {})) };
    let path = source.ask(folder, survey, limits::PATH_BYTES).await?;
    match path.strip_prefix(b"/").filter(|_| path.len() <= limits::PATH_BYTES) {
        Some(b"") => Ok(Vec::new()),
        Some(rest) if rest.split(|&byte| byte == b'/').all(is_name) => Ok(path.to_vec()),
        _ => Err(unexpected()),
    }
}

#[derive(Clone, Copy)]
struct Budget {
    entries: usize,
    bytes: usize,
}

pub struct Side<S> {
    source: S,
    /// The folder that is compared, if this snapshot has it.
    pub root: Option<Vec<u8>>,
    budget: Budget,
}

impl<S: Source> Side<S> {
    pub fn new(source: S, root: Option<Vec<u8>>) -> Self {
        Self { source, root, budget: Budget { entries: MAX_ENTRIES, bytes: MAX_LISTING_BYTES } }
    }

    /// `below` is empty or starts with `/`.
    pub fn path(&self, below: &[u8]) -> Bytes {
        [self.root.as_deref().unwrap_or_default(), below].concat().into()
    }

    /// As [`locate`], for a path that the guest gave, and which may lead nowhere.
    pub async fn resolve(&self, folder: &[u8]) -> Option<Vec<u8>> {
        locate(&self.source, str::from_utf8(folder).ok()?).await.ok()
    }

    async fn ask(&self, paths: Vec<Bytes>, kind: survey::Kind, limit: usize) -> Result<Bytes> {
        if paths.is_empty() {
            return Ok(Bytes::new());
        }
        let paths = paths.into_iter().map(|path| if path.is_empty() { "/".into() } else { path }).collect();
        self.source.ask("/", Survey { paths, kind: Some(kind) }, limit).await
    }

    /// A listing for each of the folders.
    pub async fn scan(&mut self, folders: Vec<Bytes>) -> Result<Vec<Listing>> {
        let mut listings = Vec::new();
        for folders in folders.chunks(PATHS_AT_ONCE).map(<[Bytes]>::to_vec) {
            let budget = self.budget;
            let answer = self.ask(folders.clone(), survey::Kind::Scan(survey::Scan {}), budget.bytes).await?;
            let (more, left) = blocking(move || parse(answer, &folders, budget)).await?;
            listings.extend(more);
            self.budget = left;
        }
        Ok(listings)
    }

    /// [`HASH_BYTES`] for each of the files, which are at most [`PATHS_AT_ONCE`].
    pub async fn hash(&self, files: Vec<Bytes>, secret: Bytes) -> Result<Bytes> {
        let length = files.len() * HASH_BYTES;
        let hashes = self.ask(files, survey::Kind::Hash(survey::Hash { secret }), length).await?;
        if hashes.len() == length { Ok(hashes) } else { Err(unexpected()) }
    }

    /// The contents of at most [`PATHS_AT_ONCE`] files, by path and size. The caller has limited the sizes.
    pub async fn gather(&self, files: Vec<(Bytes, u64)>) -> Result<Vec<Bytes>> {
        let sizes = files.iter().map(|(_, size)| usize::try_from(*size).map_err(|_| unexpected()));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let (paths, length) = (files.into_iter().map(|(path, _)| path).collect(), sizes.iter().sum());
        let mut contents = self.ask(paths, survey::Kind::Gather(survey::Gather {}), length).await?;
        if contents.len() != length {
            return Err(unexpected());
        }
        Ok(sizes.into_iter().map(|size| contents.split_to(size)).collect())
    }
}

fn parse(mut answer: Bytes, folders: &[Bytes], mut budget: Budget) -> Result<(Vec<Listing>, Budget)> {
    let too_much = || {
        Error::limit_reached(format!(
            "a snapshot has over {MAX_ENTRIES} files to look at, or over {} MiB of their names; compare a smaller folder",
            MAX_LISTING_BYTES >> 20
        ))
    };
    budget.bytes = budget.bytes.checked_sub(answer.len()).ok_or_else(too_much)?;
    let mut listings = vec![Listing::new(); folders.len()];
    while !answer.is_empty() {
        let entry = Entry::decode_length_delimited(&mut answer).map_err(|_| unexpected())?;
        let index = entry.folder as usize;
        let (folder, listing) = folders.get(index).zip(listings.get_mut(index)).ok_or_else(unexpected)?;
        let fits = entry.link_target.len() <= limits::PATH_BYTES
            && entry.owner.len().max(entry.group.len()) <= limits::USER_BYTES;
        if !fits || !is_name(&entry.name) {
            return Err(unexpected());
        }
        let path_bytes = folder.len() + 1 + entry.name.len();
        if path_bytes > limits::PATH_BYTES {
            bail!(LimitReached, "a path in {} has over {} bytes", shown(folder), limits::PATH_BYTES);
        }
        budget.entries = budget.entries.checked_sub(1).ok_or_else(too_much)?;
        budget.bytes = budget.bytes.checked_sub(path_bytes).ok_or_else(too_much)?;
        listing.insert(entry.name.clone(), entry);
    }
    Ok((listings, budget))
}

#[cfg(test)]
mod tests {
    use sandtree_common::Reason;

    use super::*;

    fn refusal(entries: &[Entry], budget: Budget) -> Option<Reason> {
        let answer: Vec<u8> = entries.iter().flat_map(Entry::encode_length_delimited_to_vec).collect();
        parse(answer.into(), &["/folder".into()], budget).err().map(|error| error.reason)
    }

    fn named(name: impl Into<Bytes>) -> Entry {
        Entry { name: name.into(), ..Entry::default() }
    }

    #[test]
    fn a_listing_that_no_file_system_could_have_is_refused() {
        let budget = Budget { entries: 10, bytes: 1 << 20 };
        assert_eq!(refusal(&[named("a")], budget), None);
        let bad = ["", ".", "..", "a/b", "a\0"].map(named).into_iter().chain([
            Entry { folder: 1, ..named("a") },
            Entry { link_target: vec![b'x'; 4096].into(), ..named("a") },
            Entry { group: "g".repeat(257), ..named("a") },
        ]);
        for entry in bad {
            assert_eq!(refusal(std::slice::from_ref(&entry), budget), Some(Reason::Internal), "{entry:?}");
        }
        assert!(parse(Bytes::from_static(&[9, 1]), &["/".into()], budget).is_err());
    }

    #[test]
    fn listings_are_limited_in_entries_bytes_and_path_length() {
        let (two, reached) = ([named("a"), named("b")], Some(Reason::LimitReached));
        assert_eq!(refusal(&two, Budget { entries: 2, bytes: 26 }), None);
        assert_eq!(refusal(&two, Budget { entries: 1, bytes: 26 }), reached);
        assert_eq!(refusal(&two, Budget { entries: 2, bytes: 25 }), reached);
        assert_eq!(refusal(&[named(vec![b'x'; 4088])], Budget { entries: 2, bytes: 1 << 20 }), reached);
    }
}
