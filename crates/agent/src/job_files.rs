//! The files in a job's folder.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;

/// The project, if it was uploaded.
pub const ARCHIVE: &str = "archive";
pub const PATCH: &str = "changes.patch";
pub const REPORT: &str = "report.md";
pub const ZIP: &str = "project.zip";

pub fn patch_name(attempt: usize) -> String {
    format!("attempt-{attempt}.patch")
}

pub async fn write(file: PathBuf, contents: Vec<u8>) -> Result<()> {
    spawn_blocking(move || write_with(&file, |temporary| Ok(temporary.write_all(&contents)?))).await?
}

/// The file is written whole and durably, or not at all.
pub fn write_with(file: &Path, fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
    let folder = file.parent().context("a file has no folder")?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    fill(temporary.as_file_mut())?;
    temporary.as_file().sync_all()?;
    temporary.persist(file)?;
    Ok(fs::File::open(folder)?.sync_all()?)
}
