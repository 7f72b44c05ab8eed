//! Writing and removing the home's small files.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};

/// Replaces a file atomically, with mode 0600.
pub fn write_private(file: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let mut new = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        new.write_all(contents)?;
        new.as_file().sync_all()?;
        new.persist(file).map_err(|error| error.error)
    };
    write().map(drop).with_context(|| format!("can't write {}", file.display()))
}

pub fn remove_if_present(file: &Path) -> io::Result<()> {
    fs::remove_file(file).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
