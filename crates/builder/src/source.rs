//! The folder or file on the caller's machine that a build reads.

use std::{
    io::Write,
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, ensure};
use sandtree_client::proto::{SourceEntry, SourceRange};

use crate::limits;

pub trait Source {
    /// Gives `take` the entries of each folder.
    fn list(&self, paths: Vec<String>, take: &mut dyn FnMut(SourceEntry) -> Result<()>) -> Result<()>;

    /// Writes exactly these bytes.
    fn read(&self, ranges: Vec<SourceRange>, out: &mut dyn Write) -> Result<()>;

    fn read_document(&self, path: &str, length: u64) -> Result<Vec<u8>> {
        check_document(path, length)?;
        let mut bytes = Vec::new();
        self.read(vec![SourceRange { path: path.into(), offset: 0, length }], &mut bytes).map(|()| bytes)
    }
}

pub fn check_document(what: &str, length: u64) -> Result<()> {
    ensure!(length <= limits::DOCUMENT_BYTES, "{what} is larger than {} MiB", limits::DOCUMENT_BYTES >> 20);
    Ok(())
}

/// A relative path with no `.` or `..`. As at the root of a file system, `..` can't climb past the top.
pub fn normalize(path: impl AsRef<Path>) -> PathBuf {
    let mut normalized = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => drop(normalized.pop()),
            _ => {}
        }
    }
    normalized
}

#[cfg(test)]
pub mod tests {
    use std::{cell::RefCell, collections::BTreeMap};

    use anyhow::Context;
    use sandtree_client::proto::FileKind;

    use super::*;

    /// Files by path. One whose content starts with `->` is a link.
    #[derive(Default)]
    pub struct MemorySource {
        pub all: BTreeMap<String, Vec<u8>>,
        /// The folders that were listed, and the files that were read.
        pub asked: RefCell<Vec<String>>,
    }

    impl MemorySource {
        pub fn of(files: &[(&str, &str)]) -> Self {
            Self { all: files.iter().map(|(path, text)| ((*path).into(), (*text).into())).collect(), ..Self::default() }
        }
    }

    impl Source for MemorySource {
        fn list(&self, paths: Vec<String>, take: &mut dyn FnMut(SourceEntry) -> Result<()>) -> Result<()> {
            let mut found = BTreeMap::new();
            for (folder, (path, bytes)) in paths.iter().flat_map(|folder| self.all.iter().map(move |it| (folder, it))) {
                let Ok(rest) = Path::new(path).strip_prefix(folder) else { continue };
                let name =
                    normalize(Path::new(folder).join(rest.iter().next().unwrap_or_default())).display().to_string();
                let (kind, link_target) = match bytes.strip_prefix(b"->") {
                    _ if name != *path => (FileKind::Folder, String::new()),
                    Some(target) => (FileKind::Link, String::from_utf8(target.into())?),
                    None => (FileKind::File, String::new()),
                };
                let (kind, size) = (kind.into(), bytes.len() as u64);
                found.insert(name.clone(), SourceEntry { path: name, kind, size, link_target, ..Default::default() });
            }
            self.asked.borrow_mut().extend(paths);
            found.into_values().try_for_each(take)
        }

        fn read(&self, ranges: Vec<SourceRange>, out: &mut dyn Write) -> Result<()> {
            for SourceRange { path, offset, length } in ranges {
                let bytes = self.all.get(&path).context("no such file")?;
                out.write_all(bytes.get(offset.try_into()?..(offset + length).try_into()?).context("too short")?)?;
                self.asked.borrow_mut().push(path);
            }
            Ok(())
        }
    }
}
