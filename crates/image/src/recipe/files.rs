//! Packs a recipe's own files as a part of its image.

use std::{collections::BTreeMap, path::Path, path::PathBuf};

use anyhow::Result;
use include_dir::{Dir, DirEntry};
use sha2::{Digest, Sha256};

use crate::{Cache, Report, cache, import, squash};

/// Later folders go over earlier ones. Gives the cache's entry.
pub fn pack<'a>(folders: impl Iterator<Item = &'a Dir<'a>>, cache: &Cache, report: &dyn Report) -> Result<PathBuf> {
    let mut files = BTreeMap::new();
    for folder in folders {
        collect(folder, folder.path(), &mut files)?;
    }
    let mut tarball = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(if bytes.starts_with(b"#!") { 0o755 } else { 0o644 });
        header.set_size(bytes.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tarball.append_data(&mut header, path, bytes)?;
    }
    let tarball = tarball.into_inner()?;
    let key = cache::key("image-files", &[&hex::encode(Sha256::digest(&tarball)), squash::OPTIONS]);
    cache.entry(&key, report, |into| import::pack(&tarball[..], into))
}

fn collect<'a>(folder: &'a Dir<'a>, top: &Path, files: &mut BTreeMap<&'a Path, &'a [u8]>) -> Result<()> {
    for entry in folder.entries() {
        match entry {
            // Left by running the interpreter from a checkout.
            DirEntry::Dir(inner) if inner.path().ends_with("__pycache__") => {}
            DirEntry::Dir(inner) => collect(inner, top, files)?,
            DirEntry::File(file) => drop(files.insert(file.path().strip_prefix(top)?, file.contents())),
        }
    }
    Ok(())
}
