//! Whether the folders that Sandtree writes to will do.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::statvfs::{FsFlags, statvfs},
    unistd::{AccessFlags, access},
};

use super::Check;

/// With less, `base` can't be built or stored.
const LEAST_FREE_GIB: u64 = 1;
const WANTED_FREE_GIB: u64 = 4;

/// What is kept in a folder, which decides the mount options that it can't have.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Contents {
    Data,
    Programs,
    /// Programs and device nodes.
    Jails,
}

/// The folder need not exist yet. `variable` is the one that moves it.
pub fn folder(subject: &'static str, path: &Path, variable: &str, contents: Contents) -> Check {
    let shown = path.display();
    match free_gib(path, contents) {
        Err(error) => Check::fault(subject, format!("{shown} {error:#}, or set {variable} to another folder")),
        Ok(free) if free < WANTED_FREE_GIB => {
            Check::warning(subject, format!("{shown} has under {WANTED_FREE_GIB} GiB free; make room"))
        }
        Ok(free) => Check::good(subject, format!("{shown}, with {free} GiB free")),
    }
}

/// As [`folder`], for one that is about to be filled.
pub fn folder_with_room(subject: &'static str, path: &Path, variable: &str, contents: Contents) -> Check {
    if free_gib(path, contents).is_ok_and(|free| free < LEAST_FREE_GIB) {
        let text = format!("has under {LEAST_FREE_GIB} GiB free; make room, or set {variable} to another folder");
        return Check::fault(subject, format!("{} {text}", path.display()));
    }
    folder(subject, path, variable, contents)
}

fn free_gib(path: &Path, contents: Contents) -> Result<u64> {
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let is_writable = existing.is_dir() && access(existing, AccessFlags::W_OK).is_ok();
    ensure!(is_writable, "is not a folder that you can write to; change that");
    let stats = statvfs(existing).context("can't be examined")?;
    if let Some(option) = missing_option(stats.flags(), contents) {
        let mount_point = mount_point(existing)?;
        anyhow::bail!(
            "is on a file system that is mounted no{option}; run `mount -o remount,{option} {}` and correct /etc/fstab",
            mount_point.display()
        );
    }
    Ok(stats.blocks_available().saturating_mul(stats.fragment_size()) >> 30)
}

fn missing_option(flags: FsFlags, contents: Contents) -> Option<&'static str> {
    if contents != Contents::Data && flags.contains(FsFlags::ST_NOEXEC) {
        return Some("exec");
    }
    (contents == Contents::Jails && flags.contains(FsFlags::ST_NODEV)).then_some("dev")
}

fn mount_point(folder: &Path) -> Result<PathBuf> {
    let folder = fs::canonicalize(folder)?;
    let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
    Ok(folder.ancestors().take_while(|outer| device(outer) == device(&folder)).last().unwrap_or(&folder).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::Severity;

    #[test]
    fn a_home_need_not_exist_yet_but_cannot_be_under_a_file() {
        let parent = tempfile::tempdir().unwrap();
        fs::write(parent.path().join("file"), "").unwrap();
        let severity = |path| folder("home", &parent.path().join(path), "X", Contents::Data).severity;
        assert_ne!(severity("new/home"), Severity::Fault);
        assert_eq!(severity("file/home"), Severity::Fault);
    }

    #[test]
    fn jails_need_devices_and_programs() {
        let all = [Contents::Data, Contents::Programs, Contents::Jails];
        assert_eq!(all.map(|it| missing_option(FsFlags::ST_NODEV, it)), [None, None, Some("dev")]);
        assert_eq!(all.map(|it| missing_option(FsFlags::ST_NOEXEC, it)), [None, Some("exec"), Some("exec")]);
        assert_eq!(all.map(|it| missing_option(FsFlags::ST_NOSUID, it)), [None; 3]);
        assert_eq!(mount_point(Path::new("/proc/self/fd")).unwrap(), Path::new("/proc"));
    }
}
