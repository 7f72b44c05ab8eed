//! What a patch leaves out: `.git`, and the files that git ignores and doesn't track.
//!
//! A file must be ignored in the first snapshot too, so that no change is hidden by a change to the rules.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, sync::Arc};

use bytes::Bytes;
use ignore::gitignore::Gitignore;
use sandtree_common::{Error, Result, bail, blocking, limits};
use sandtree_files::gitignore;

use super::{
    index::Index,
    shown,
    side::{Entry, Kind, Listing, Side, Source, kind},
};

const GIT: &[u8] = b".git";
/// Of all of a snapshot's `.gitignore` files together. Their compiled form is far larger.
const MAX_BYTES: u64 = 2 << 20;
/// Every name is tried against each of them.
const MAX_NESTED: usize = 64;
/// Of all of a snapshot's git indexes together, or of their paths where those are longer.
const MAX_INDEX_BYTES: usize = 64 << 20;

#[derive(Clone, Default)]
enum Tracked {
    /// Outside a repository.
    #[default]
    Nothing,
    Listed(Arc<Index>),
    /// The index can't be read.
    Unknown,
}

/// The rules in force in one folder of one snapshot.
#[derive(Clone, Default)]
pub struct Rules {
    /// The folder's path from the top of its repository, or else of the comparison: empty, or ending in `/`.
    path: Vec<u8>,
    /// Outermost first, each with the length that `path` had in its own folder.
    files: Vec<(usize, Arc<Gitignore>)>,
    /// The folder itself is ignored, and so is all that it holds.
    ignored: bool,
    tracked: Tracked,
}

/// Whether a patch leaves out one of `entries`, which are what the two snapshots have under `name`.
pub fn leave_out(
    [from, to]: &[Rules; 2],
    name: &[u8],
    entries: &[Option<Entry>; 2],
    entry: &Entry,
    track_all: bool,
) -> bool {
    // `git apply` refuses it in any case of letters.
    if name.eq_ignore_ascii_case(GIT) {
        return true;
    }
    let is_folder = kind(entry) == Kind::Folder;
    let may_be_tracked = entries[0].is_some() && (track_all || matches!(from.tracked, Tracked::Unknown));
    from.ignores(name, is_folder)
        && (entries[1].is_none() || to.ignores(name, is_folder))
        && !(may_be_tracked || from.tracks(name) || to.tracks(name))
}

impl Rules {
    fn ignores(&self, name: &[u8], is_folder: bool) -> bool {
        let path = [&self.path[..], name].concat();
        let mut verdicts =
            self.files.iter().rev().map(|(start, file)| file.matched(OsStr::from_bytes(&path[*start..]), is_folder));
        self.ignored || verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    fn tracks(&self, name: &[u8]) -> bool {
        matches!(&self.tracked, Tracked::Listed(index) if index.tracks(&[&self.path[..], name].concat()))
    }

    /// The rules that a folder in this one starts with.
    pub fn below(&self, name: &[u8]) -> Self {
        Self { path: [&self.path[..], name, b"/"].concat(), ignored: self.ignores(name, true), ..self.clone() }
    }

    fn add(&mut self, folder: &[u8], file: Gitignore) -> Result<()> {
        if self.files.len() == MAX_NESTED {
            bail!(LimitReached, "over {MAX_NESTED} .gitignore files apply in {}", shown(folder));
        }
        self.files.push((self.path.len(), Arc::new(file)));
        Ok(())
    }
}

/// Reads one snapshot's `.gitignore` files and git indexes, within the limits.
#[derive(Default)]
pub struct Reader {
    bytes: u64,
    index_bytes: usize,
}

impl Reader {
    /// The rules that reach `root` from the folders above it, if they are in a repository. The side need not have them
    /// all. A caller who names an ignored folder gets its files.
    pub async fn above<S: Source>(&mut self, side: &mut Side<S>, root: &[u8]) -> Result<Rules> {
        let (mut steps, mut folder, mut exists) = (Vec::new(), Vec::new(), true);
        for name in root.split(|&byte| byte == b'/').skip(1) {
            let path = Bytes::from(folder.clone());
            let listing = if exists { side.scan(vec![path.clone()]).await?.remove(0) } else { Listing::new() };
            exists = listing.get(name).is_some_and(|entry| kind(entry) == Kind::Folder);
            steps.push((path, listing, name));
            folder.extend([b"/", name].concat());
        }
        let top = steps.iter().rposition(|(_, listing, _)| listing.contains_key(GIT)).unwrap_or(steps.len());
        let mut rules = Rules::default();
        for (folder, listing, name) in steps.into_iter().skip(top) {
            self.enter(side, vec![(folder, &listing, &mut rules)]).await?;
            rules = Rules { ignored: false, ..rules.below(name) };
        }
        Ok(rules)
    }

    /// `None` if the index can't be found or read. `git` is the `.git` in the repository's `top` folder.
    async fn index<S: Source>(&mut self, side: &mut Side<S>, top: &[u8], git: &Entry) -> Result<Option<Index>> {
        let mut folder = [top, b"/", GIT].concat();
        // A worktree or a submodule names its folder.
        if kind(git) == Kind::File {
            if git.size > limits::PATH_BYTES as u64 {
                return Ok(None);
            }
            let text = side.gather(vec![(folder.into(), git.size)]).await?.remove(0);
            let Some(named) = text.strip_prefix(b"gitdir: ").map(<[u8]>::trim_ascii_end) else { return Ok(None) };
            folder = if named.starts_with(b"/") { named.into() } else { [top, b"/", named].concat() };
        }
        if kind(git) != Kind::Folder {
            let Some(found) = side.resolve(&folder).await else { return Ok(None) };
            folder = found;
        }
        let listing = side.scan(vec![folder.clone().into()]).await?.remove(0);
        let Some(file) = listing.get(&b"index"[..]) else { return Ok(Some(Index::default())) };
        let room = MAX_INDEX_BYTES - self.index_bytes;
        if kind(file) != Kind::File || file.size > room as u64 {
            return Ok(None);
        }
        let bytes = side.gather(vec![([&folder[..], b"/index"].concat().into(), file.size)]).await?.remove(0);
        let length = bytes.len();
        let index = blocking(move || Result::<_>::Ok(Index::parse(&bytes, room))).await?;
        self.index_bytes += index.as_ref().map_or(0, Index::path_bytes).max(length);
        Ok(index)
    }

    /// Adds each folder's own `.gitignore` to its rules. Those from outside a repository don't reach into it.
    pub async fn enter<S: Source>(
        &mut self,
        side: &mut Side<S>,
        folders: Vec<(Bytes, &Listing, &mut Rules)>,
    ) -> Result<()> {
        let (mut files, mut ruled) = (Vec::new(), Vec::new());
        for (folder, listing, rules) in folders {
            if let Some(git) = listing.get(GIT) {
                let index = self.index(side, &folder, git).await?;
                let tracked = index.map_or(Tracked::Unknown, |index| Tracked::Listed(index.into()));
                *rules = Rules { tracked, ..Rules::default() };
            }
            // Git follows no link here either.
            let is_read = |file: &&Entry| kind(file) == Kind::File && file.size > 0 && !rules.ignored;
            if let Some(file) = listing.get(&b".gitignore"[..]).filter(is_read) {
                self.bytes = self.bytes.saturating_add(file.size);
                files.push(([&folder[..], b"/.gitignore"].concat().into(), file.size));
                ruled.push((folder, rules));
            }
        }
        if self.bytes > MAX_BYTES {
            bail!(LimitReached, "the .gitignore files have over {} MiB together", MAX_BYTES >> 20);
        }
        if files.is_empty() {
            return Ok(());
        }
        let texts = side.gather(files).await?;
        let compiled =
            blocking(move || Result::<_>::Ok(texts.iter().map(|text| compile(text)).collect::<Vec<_>>())).await?;
        for ((folder, rules), file) in ruled.into_iter().zip(compiled) {
            let file = file
                .ok_or_else(|| Error::limit_reached(format!("the .gitignore in {} is too complex", shown(&folder))))?;
            rules.add(&folder, file)?;
        }
        Ok(())
    }
}

fn compile(text: &[u8]) -> Option<Gitignore> {
    gitignore::compile(&String::from_utf8_lossy(text), false).ok()
}
