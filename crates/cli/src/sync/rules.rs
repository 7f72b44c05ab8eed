//! Which paths are left alone.

use std::{
    io::{self, Read},
    path::Path,
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandtree_client::LocalFolder;

use super::tree;

pub const MAX_RULES_BYTES: u64 = 1 << 20;

/// The `.gitignore` files from one folder up to the root, on one side.
#[derive(Clone, Default)]
pub struct Rules(Option<Rc<Level>>);

struct Level {
    folder: String,
    patterns: Gitignore,
    above: Rules,
}

impl Rules {
    /// These rules, and those of a `.gitignore` in `folder`.
    pub fn with(&self, folder: &str, text: Option<&[u8]>) -> Result<Self> {
        let Some(text) = text else { return Ok(self.clone()) };
        let mut builder = GitignoreBuilder::new(".");
        for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
            // Git passes over a malformed pattern too.
            let _ = builder.add_line(None, line);
        }
        let patterns = builder.build().context("can't use its .gitignore")?;
        Ok(Self(Some(Rc::new(Level { folder: folder.into(), patterns, above: self.clone() }))))
    }

    /// The nearest file that has a pattern for `path` decides.
    pub fn ignore(&self, path: &str, is_folder: bool) -> bool {
        std::iter::successors(self.0.as_deref(), |level| level.above.0.as_deref())
            .map(|level| level.patterns.matched(path[level.folder.len()..].trim_start_matches('/'), is_folder))
            .find(|found| !found.is_none())
            .is_some_and(|found| found.is_ignore())
    }
}

/// Never synced, whatever the rules say. A file system that ignores case takes `.GIT` for `.git`.
pub fn is_reserved(path: &str) -> bool {
    let name = tree::split(path).1;
    name.eq_ignore_ascii_case(".git") || name.starts_with(".sandtree-")
}

pub fn read_local(root: &LocalFolder, path: &str) -> Result<Option<Vec<u8>>> {
    let file = match root.open_file(Path::new(path)) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        file => file.with_context(|| format!("can't read {path}"))?,
    };
    let mut text = Vec::new();
    file.take(MAX_RULES_BYTES + 1).read_to_end(&mut text).with_context(|| format!("can't read {path}"))?;
    ensure!(text.len() as u64 <= MAX_RULES_BYTES, "{path} is larger than 1 MiB");
    Ok(Some(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_file_is_anchored_at_its_folder_and_overrides_those_above() {
        let root = Rules::default().with("", Some(b"*.log\n/top\nbuild/\n[\n")).unwrap();
        let nested = root.with("sub", Some(b"!keep.log\r\n/here\r\n")).unwrap();
        assert!(root.ignore("top", false) && !nested.ignore("sub/top", false));
        assert!(nested.ignore("sub/a.log", false) && !nested.ignore("sub/keep.log", false));
        assert!(nested.ignore("sub/here", false) && !nested.ignore("sub/deeper/here", false));
        assert!(nested.ignore("sub/build", true) && !nested.ignore("sub/build", false));
    }
}
