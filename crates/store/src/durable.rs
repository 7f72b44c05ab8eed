//! Every step that changes what a crash would leave. They all pass through here so that tests can crash at each.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use crate::Result;
use crate::error::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Survives a power cut, as does everything written before it.
    Synced,
    /// Survives the end of the process. A power cut may undo it, with all that follows it.
    Lazy,
}

#[derive(Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only tests look inside"))]
pub(crate) enum Step<'a> {
    /// A file's content, or a folder's entries, are durable.
    Synced(&'a File),
    /// A file was renamed or removed.
    Moved,
    Committed(Durability),
}

#[cfg(not(test))]
pub(crate) fn passed(_: Step<'_>) {}
#[cfg(test)]
pub(crate) use crate::tests::crash::passed;

pub(crate) fn sync(file: &File, what: &Path) -> Result<()> {
    file.sync_all().at("sync", what)?;
    passed(Step::Synced(file));
    Ok(())
}

pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    sync(&File::open(path).at("open", path)?, path)
}

pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).at("create", to)?;
    passed(Step::Moved);
    Ok(())
}

/// A file that is already gone is no error.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        result => result.at("remove", path)?,
    }
    passed(Step::Moved);
    Ok(())
}
