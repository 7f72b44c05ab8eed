//! What a patch leaves out: `.git`, and what the `.gitignore` files name.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, sync::Arc};

use bytes::Bytes;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::{
    limit_reached, shown,
    side::{Kind, Listing, Side, Source, kind},
};
use crate::error::{Result, blocking};

/// Of all the `.gitignore` files together. Their compiled form is far larger.
const MAX_BYTES: u64 = 2 << 20;
/// Every name is tried against each of them.
const MAX_NESTED: usize = 64;

/// The rules in force in one folder.
#[derive(Clone, Default)]
pub struct Rules {
    /// The folder's path from that of the first file: empty, or ending in `/`.
    path: Vec<u8>,
    /// Outermost first, each with the length that `path` had in its own folder.
    files: Vec<(usize, Arc<Gitignore>)>,
}

impl Rules {
    pub fn leave_out(&self, name: &[u8], is_folder: bool) -> bool {
        // `git apply` refuses it in any case of letters.
        if name.eq_ignore_ascii_case(b".git") {
            return true;
        }
        let path = [&self.path[..], name].concat();
        let mut verdicts =
            self.files.iter().rev().map(|(start, file)| file.matched(OsStr::from_bytes(&path[*start..]), is_folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    /// The rules that a folder in this one starts with.
    pub fn below(&self, name: &[u8]) -> Self {
        let path = if self.files.is_empty() { Vec::new() } else { [&self.path[..], name, b"/"].concat() };
        Self { path, files: self.files.clone() }
    }

    fn add(&mut self, folder: &[u8], file: Gitignore) -> Result<()> {
        if self.files.len() == MAX_NESTED {
            return Err(limit_reached(format!("over {MAX_NESTED} .gitignore files apply in {}", shown(folder))));
        }
        self.files.push((self.path.len(), Arc::new(file)));
        Ok(())
    }
}

/// Reads `.gitignore` files, within one limit.
#[derive(Default)]
pub struct Reader {
    bytes: u64,
}

impl Reader {
    /// The rules that reach the side's folder from those above it, if they are in a repository.
    pub async fn above<S: Source>(&mut self, side: &mut Side<S>) -> Result<Rules> {
        let root = side.path(b"");
        let slashes = (0..root.len()).filter(|&index| root[index] == b'/');
        let folders: Vec<_> = slashes.map(|slash| root.slice(..slash)).collect();
        let listings = side.scan(folders.clone()).await?;
        let top = listings.iter().rposition(is_repository).unwrap_or(listings.len());
        let mut rules = Rules::default();
        for (folder, listing) in folders.into_iter().zip(&listings).skip(top) {
            let name = root[folder.len() + 1..].split(|&byte| byte == b'/').next().unwrap_or_default();
            self.enter(side, vec![(folder, listing, &mut rules)]).await?;
            rules = rules.below(name);
        }
        Ok(rules)
    }

    /// Adds each folder's own `.gitignore` to its rules. Those from outside a repository don't reach into it.
    pub async fn enter<S: Source>(
        &mut self,
        side: &Side<S>,
        folders: Vec<(Bytes, &Listing, &mut Rules)>,
    ) -> Result<()> {
        let (mut files, mut ruled) = (Vec::new(), Vec::new());
        for (folder, listing, rules) in folders {
            if is_repository(listing) {
                *rules = Rules::default();
            }
            // Git follows no link here either.
            if let Some(file) = listing.get(&b".gitignore"[..]).filter(|file| kind(file) == Kind::File && file.size > 0)
            {
                self.bytes = self.bytes.saturating_add(file.size);
                files.push(([&folder[..], b"/.gitignore"].concat().into(), file.size));
                ruled.push((folder, rules));
            }
        }
        if self.bytes > MAX_BYTES {
            return Err(limit_reached(format!("the .gitignore files have over {} MiB together", MAX_BYTES >> 20)));
        }
        if files.is_empty() {
            return Ok(());
        }
        let texts = side.gather(files).await?;
        let compiled = blocking(move || Result::Ok(texts.iter().map(|text| compile(text)).collect::<Vec<_>>())).await?;
        for ((folder, rules), file) in ruled.into_iter().zip(compiled) {
            let file =
                file.ok_or_else(|| limit_reached(format!("the .gitignore in {} is too complex", shown(&folder))))?;
            rules.add(&folder, file)?;
        }
        Ok(())
    }
}

fn is_repository(listing: &Listing) -> bool {
    listing.contains_key(&b".git"[..])
}

fn compile(text: &[u8]) -> Option<Gitignore> {
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        // As in git, a line that is no pattern matches nothing.
        let _ = builder.add_line(None, &with_plain_braces(line));
    }
    builder.build().ok()
}

/// The crate takes `{a,b}` for a choice, and git doesn't.
fn with_plain_braces(line: &str) -> String {
    let (mut plain, mut escaped) = (String::new(), false);
    for character in line.chars() {
        if matches!(character, '{' | '}') && !escaped {
            plain.push('\\');
        }
        plain.push(character);
        escaped = character == '\\' && !escaped;
    }
    plain
}
