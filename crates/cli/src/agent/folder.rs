//! The user's folder: what goes to the agent, and the patch that comes back.

use std::{fs::File, io::BufWriter, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use ignore::WalkBuilder;
use sandtree_agent::ARCHIVE_BYTES;
use tempfile::{NamedTempFile, TempPath};

use crate::print;

/// Only the folder's own `.gitignore` files count, as they are all that the patch will follow.
pub fn pack(folder: &Path, file: NamedTempFile) -> Result<TempPath> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let (mut tar, mut bytes) = (tar::Builder::new(BufWriter::new(file.as_file())), 0);
    tar.follow_symlinks(false);
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false).git_ignore(true).require_git(false).filter_entry(|entry| entry.file_name() != ".git");
    for entry in walk.build().skip(1) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        bytes += metadata.len() + 512;
        ensure!(bytes <= ARCHIVE_BYTES, "{} holds over 1 GiB; name what is not needed in .gitignore", folder.display());
        if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
            let added = tar.append_path_with_name(entry.path(), entry.path().strip_prefix(folder)?);
            added.with_context(|| format!("can't read {}", entry.path().display()))?;
        }
    }
    tar.into_inner()?.into_inner().map_err(|error| error.into_error())?;
    Ok(file.into_temp_path())
}

pub fn needs_git() -> Result<()> {
    Command::new("git").arg("--version").output().map(drop).context("--apply needs git")
}

/// All of it or none. Git lets no patch reach outside the folder.
pub fn apply(folder: &Path, patch: &Path) -> Result<()> {
    // Inside a repository, git would take the paths from its top, and pass over them in silence.
    let mut git = Command::new("git");
    git.args(["apply", "--whitespace=nowarn", "-"]).env("GIT_DIR", "/dev/null").current_dir(folder);
    let applied = git.stdin(File::open(patch)?).output()?;
    let said = String::from_utf8_lossy(&applied.stderr);
    ensure!(applied.status.success(), "the patch was not applied, and the folder is as it was: {}", said.trim());
    print::note(format_args!("The patch was applied to {}.", folder.display()));
    Ok(())
}
