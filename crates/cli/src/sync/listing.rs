//! One folder's entries, on either side, in one form.

use std::{collections::BTreeMap, fs, io, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Result, ensure};
use sandtree_client::proto::{FileInfo, FileKind};

use super::{FolderPair, contents::MAX_FILE_BYTES, state::Stamp};

/// By name.
pub type Listing = BTreeMap<String, Item>;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        stamp: Stamp,
    },
    Link {
        target: String,
    },
    /// A pipe, socket or device, which is passed over in silence.
    Special,
    Unsupported {
        why: &'static str,
    },
}

impl Item {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    fn file(mode: u32, stamp: Stamp) -> Self {
        if stamp.size > MAX_FILE_BYTES {
            return Self::Unsupported { why: "it is larger than 1 GiB" };
        }
        Self::File { mode: mode & 0o777, stamp }
    }

    fn link(target: String) -> Self {
        if target.contains(char::REPLACEMENT_CHARACTER) {
            return Self::Unsupported { why: "its target is not UTF-8" };
        }
        Self::Link { target }
    }

    fn named(self, name: &str) -> Self {
        if name.contains(char::REPLACEMENT_CHARACTER) {
            Self::Unsupported { why: "its name is not UTF-8" }
        } else {
            self
        }
    }
}

/// `None` if nothing is there.
pub fn local_item(path: &Path) -> io::Result<Option<Item>> {
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        metadata => metadata?,
    };
    Ok(Some(match metadata.file_type() {
        kind if kind.is_dir() => Item::Folder { mode: metadata.mode() & 0o777 },
        kind if kind.is_file() => Item::file(metadata.mode(), Stamp::from(&metadata)),
        kind if kind.is_symlink() => Item::link(fs::read_link(path)?.to_string_lossy().into()),
        _ => Item::Special,
    }))
}

pub fn local(folder: &Path) -> io::Result<Listing> {
    let mut listing = Listing::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        listing.extend(local_item(&entry.path())?.map(|item| (name.clone(), item.named(&name))));
    }
    Ok(listing)
}

pub async fn remote(pair: &FolderPair, folder: &str) -> Result<Listing> {
    pair.files.list(&pair.remote_path(folder)).await?.into_iter().map(remote_item).collect()
}

/// Only the last name of the guest's path is used, and only if it is a plain name.
fn remote_item(info: FileInfo) -> Result<(String, Item)> {
    let name = info.path.rsplit('/').next().unwrap_or_default();
    // U+FFFD takes three bytes for each that it stands for.
    let plain = !matches!(name, "" | "." | "..") && !name.contains('\0') && name.len() <= 3 * 255;
    ensure!(plain && info.link_target.len() <= 3 * 4096, "the sandbox listed an entry that no folder can have");
    let item = match info.kind() {
        FileKind::Folder => Item::Folder { mode: info.mode & 0o777 },
        FileKind::File => Item::file(info.mode, Stamp::from(&info)),
        FileKind::Link => Item::link(info.link_target),
        FileKind::Other | FileKind::Unspecified => Item::Special,
    };
    Ok((name.into(), item.named(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(path: &str) -> Option<(String, Item)> {
        remote_item(FileInfo { path: path.into(), kind: FileKind::Folder.into(), mode: 0o6755, ..Default::default() })
            .ok()
    }

    #[test]
    fn a_listing_gives_only_plain_names_and_plain_modes() {
        assert_eq!(listed("/project/../../etc"), Some(("etc".into(), Item::Folder { mode: 0o755 })));
        for path in ["", "/", "/project/..", "/project/.", "/project/a\0b", &"x".repeat(1000)] {
            assert_eq!(listed(path), None, "{path}");
        }
    }
}
