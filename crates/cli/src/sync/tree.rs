//! What sync knows of a folder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::contents;

/// By path from the root, with `/` between names. The root itself is the empty path, and has no entry.
pub type Tree = BTreeMap<String, Entry>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        hash: String,
    },
    Link {
        target: String,
    },
    /// Something that is ignored or can't be read. It and all below it are left alone, on both sides.
    Skipped,
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub fn hash(&self) -> Option<&str> {
        match self {
            Self::File { hash, .. } => Some(hash),
            _ => None,
        }
    }

    /// The hash of a file's content or of a link's target, and otherwise empty.
    pub fn fingerprint(&self) -> String {
        match self {
            Self::Link { target } => contents::hash(target.as_bytes()),
            _ => self.hash().unwrap_or_default().into(),
        }
    }

    pub fn mode(&self) -> Option<u32> {
        match self {
            Self::File { mode, .. } | Self::Folder { mode } => Some(*mode),
            _ => None,
        }
    }

    /// Whether the two differ in their mode at most.
    pub fn same_content(&self, other: &Self) -> bool {
        self == other
            || (self.is_folder() && other.is_folder())
            || (self.hash().is_some() && self.hash() == other.hash())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

/// The folder and the name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The path itself, then each folder above it but the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| path.rsplit_once('/').map(|(folder, _)| folder))
}
