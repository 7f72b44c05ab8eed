//! Visits a tree without recursion, since the workload decides how deep it is.

use std::{
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use super::{context::FileContext, error::PathContext};
use crate::failure::Result;

/// Gives `visit` everything below `root`, by relative name, each folder before what is in it.
/// Links are not followed, and what vanishes meanwhile is left out.
pub fn walk(
    context: &FileContext,
    root: &Path,
    verb: &str,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        let entries = match fs::read_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && path != root => continue,
            entries => entries.at(verb, &path)?,
        };
        for entry in entries {
            let entry = context.check_stopped().and(entry).at(verb, &path)?;
            let name = folder.join(entry.file_name());
            match entry.metadata().and_then(|metadata| visit(&name, &metadata).map(|()| metadata.is_dir())) {
                Ok(true) => folders.push(name),
                Err(error) if error.kind() != io::ErrorKind::NotFound || entry.metadata().is_ok() => {
                    return Err(error).at(verb, &entry.path());
                }
                _ => {}
            }
        }
    }
    Ok(())
}
