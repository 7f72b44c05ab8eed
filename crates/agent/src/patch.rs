//! The daemon's patches, file by file.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use anyhow::{Context, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sha2::{Digest, Sha256};

const HEADER: &[u8] = b"diff --git ";
/// What running a project leaves in it, even where no `.gitignore` says so.
const CACHES: [&str; 8] =
    ["__pycache__", ".venv", ".tox", ".nox", ".hypothesis", ".pytest_cache", ".mypy_cache", ".ruff_cache"];
/// Only the new files in it are left out, since some projects keep it under version control.
const PACKAGES: &str = "node_modules";

pub struct Change<'a> {
    path: Vec<u8>,
    pub text: &'a [u8],
}

pub struct ProtectedPaths(Gitignore);

/// A line of a file's content starts with a mark, so none can pass for a header.
pub fn changes(patch: &[u8]) -> Vec<Change<'_>> {
    let (mut starts, mut offset) = (Vec::new(), 0);
    for line in patch.split_inclusive(|&byte| byte == b'\n') {
        starts.extend(line.strip_prefix(HEADER).map(|names| (offset, path(names))));
        offset += line.len();
    }
    let ends: Vec<_> = starts.iter().skip(1).map(|(start, _)| *start).chain([patch.len()]).collect();
    starts.into_iter().zip(ends).map(|((start, path), end)| Change { path, text: &patch[start..end] }).collect()
}

/// Unless the patch `is_whole`, its last change stays, for the rest of that to be added to.
pub fn without_caches(patch: &[u8], is_whole: bool) -> Vec<u8> {
    let all = changes(patch);
    let kept = all.iter().zip(1..).filter(|(change, place)| !change.is_cache() || !is_whole && *place == all.len());
    join(kept.map(|(change, _)| change))
}

pub fn join<'a>(changes: impl IntoIterator<Item = &'a Change<'a>>) -> Vec<u8> {
    changes.into_iter().map(|change| change.text).collect::<Vec<_>>().concat()
}

/// The daemon reports no renames, so both names are one. It quotes a name that has a space, and escapes in octal.
fn path(names: &[u8]) -> Vec<u8> {
    let end = if names.starts_with(b"\"") { b'"' } else { b' ' };
    let (mut bytes, mut path) = (names.iter().copied().skip(if end == b'"' { 3 } else { 2 }), Vec::new());
    while let Some(byte) = bytes.next().filter(|&byte| byte != end) {
        path.extend(match byte {
            b'\\' => bytes.next().map(|first| match first {
                b'0'..=b'3' => bytes.by_ref().take(2).fold(first & 7, |sum, digit| sum << 3 | digit & 7),
                other => other,
            }),
            byte => Some(byte),
        });
    }
    path
}

impl Change<'_> {
    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    pub fn name(&self) -> String {
        self.path().to_string_lossy().into()
    }

    pub fn digest(&self) -> String {
        hex::encode(&Sha256::digest(self.text)[..16])
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.text.split(|&byte| byte == b'\n')
    }

    pub fn is_new(&self) -> bool {
        self.lines().nth(1).is_some_and(|line| line.starts_with(b"new file mode "))
    }

    pub fn is_removal(&self) -> bool {
        self.lines().nth(1).is_some_and(|line| line.starts_with(b"deleted file mode "))
    }

    pub fn removed_lines(&self) -> usize {
        self.lines().skip_while(|line| !line.starts_with(b"@@")).filter(|line| line.starts_with(b"-")).count()
    }

    /// A link can take a folder's place, so a file counts as a folder too.
    pub fn matches(&self, patterns: &Gitignore) -> bool {
        self.path().has_root() || patterns.matched_path_or_any_parents(self.path(), true).is_ignore()
    }

    fn is_cache(&self) -> bool {
        self.path().iter().any(|part| CACHES.iter().any(|cache| part == *cache) || part == PACKAGES && self.is_new())
    }
}

impl ProtectedPaths {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            builder
                .add_line(None, &pattern.strip_prefix("./").map_or(pattern.clone(), |rest| format!("/{rest}")))
                .context("`protect`")?;
        }
        Ok(Self(builder.build().context("`protect`")?))
    }

    pub fn covers(&self, change: &Change) -> bool {
        change.matches(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caches_and_installed_packages_are_left_out_but_not_an_edit_of_the_projects_own_packages() {
        let patch = "diff --git a/.pytest_cache/a b/.pytest_cache/a\n@@\n\
            diff --git a/node_modules/new b/node_modules/new\nnew file mode 100644\n\
            diff --git a/node_modules/own b/node_modules/own\n@@\n";
        let kept = without_caches(patch.as_bytes(), true);
        assert_eq!(changes(&kept).iter().map(Change::name).collect::<Vec<_>>(), ["node_modules/own"]);
    }

    #[test]
    fn a_protected_path_is_found_however_it_is_written() {
        let names = ["src/a.py", "tests/b.py", "tests", "deep/conftest.py", "deep/tests/c", "data/x", "deep/data/x"];
        let mut patch: String =
            names.iter().map(|name| format!("diff --git a/{name} b/{name}\n+diff --git a/x b/x\n")).collect();
        patch += r#"diff --git "a/caf\303\251 \"b\"/\\" "b/caf\303\251 \"b\"/\\""#;
        let all = changes(patch.as_bytes());
        assert_eq!(all.iter().flat_map(|change| change.text).copied().collect::<Vec<_>>(), patch.as_bytes());
        assert_eq!(all[7].name(), "café \"b\"/\\");

        let protected = ProtectedPaths::new(&["tests/", "conftest.py", "./data", "café*"].map(String::from)).unwrap();
        let kept: Vec<_> = all.iter().filter(|change| !protected.covers(change)).map(Change::name).collect();
        assert_eq!(kept, ["src/a.py", "deep/data/x"]);
    }
}
