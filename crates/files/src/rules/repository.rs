//! What a repository adds to its `.gitignore` files: two more ignore files, and the files that it tracks.
//!
//! Git itself reads the index and the configuration, which have more formats than any library knows.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use ignore::gitignore::gitconfig_excludes_path;

/// A folder that is in no repository still has global excludes. All paths are absolute.
#[derive(Default)]
pub struct Repository {
    pub global_excludes: Option<PathBuf>,
    pub info_exclude: PathBuf,
    pub ignore_case: bool,
    tracked: BTreeSet<PathBuf>,
    /// The files and folders that all this was read from.
    sources: Vec<PathBuf>,
}

impl Repository {
    pub fn starts_at(folder: &Path) -> bool {
        git_folder(folder).join("HEAD").exists()
    }

    pub fn open(top: &Path) -> Result<Self> {
        let own = git_folder(top);
        // A worktree has its own index, and shares the rest.
        let shared = pointed_to(&own, "commondir", "").unwrap_or_else(|| own.clone());
        let git = |arguments: &[&str]| git(top, &own, arguments);
        let configured = git(&["config", "-z", "--path", "--get", "core.excludesFile"])?.pop();
        let global_excludes =
            configured.or_else(gitconfig_excludes_path).filter(|path| path != "").map(|path| top.join(path));
        let ignore_case = git(&["config", "-z", "--bool", "--get", "core.ignoreCase"])? == [Path::new("true")];
        let tracked = if own.join("index").exists() { git(&["ls-files", "-z"])? } else { Vec::new() };

        let origins = git(&["config", "-z", "--list", "--name-only", "--show-origin"])?;
        let configs = origins.iter().filter_map(|origin| origin.as_os_str().as_bytes().strip_prefix(b"file:"));
        let info_exclude = shared.join("info/exclude");
        let sources = (configs.map(|path| top.join(OsStr::from_bytes(path))))
            .chain(global_excludes.clone())
            .chain([own, shared, info_exclude.clone()])
            .flat_map(|path| [path.canonicalize().unwrap_or_else(|_| path.clone()), path])
            .collect();
        let tracked = tracked.into_iter().map(|path| top.join(path)).collect();
        Ok(Self { global_excludes, info_exclude, ignore_case, tracked, sources })
    }

    /// Whether git tracks this file, or one in this folder.
    pub fn tracks(&self, path: &Path) -> bool {
        self.tracked.range(path.to_owned()..).next().is_some_and(|tracked| tracked.starts_with(path))
    }

    pub fn was_read_from(&self, path: &Path) -> bool {
        self.sources.iter().any(|source| path.starts_with(source))
    }
}

/// In a worktree or a submodule, `.git` is a file that names it.
fn git_folder(top: &Path) -> PathBuf {
    pointed_to(top, ".git", "gitdir: ").unwrap_or_else(|| top.join(".git"))
}

fn pointed_to(folder: &Path, name: &str, prefix: &str) -> Option<PathBuf> {
    let text = fs::read(folder.join(name)).ok()?;
    Some(folder.join(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end())))
}

/// The values that git prints. There are none if it is not installed.
fn git(top: &Path, git_folder: &Path, arguments: &[&str]) -> Result<Vec<PathBuf>> {
    let mut git = Command::new("git");
    // Left to search, git could take files that came from a sandbox for a bare repository, and obey its configuration.
    git.current_dir(top).env("GIT_DIR", git_folder).env("GIT_WORK_TREE", top);
    git.env_remove("GIT_INDEX_FILE").env_remove("GIT_COMMON_DIR");
    // It runs no hook, and fetches nothing.
    git.env("GIT_ALLOW_PROTOCOL", "").args(["-c", "core.fsmonitor=false"]).args(arguments);
    let output = match git.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        output => output.context("can't run git")?,
    };
    // 1 is for a setting that has no value.
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(matches!(output.status.code(), Some(0 | 1)), "git can't read {}: {}", top.display(), said.trim());
    let values = output.stdout.split_inclusive(|&byte| byte == 0).filter_map(|value| value.strip_suffix(&[0]));
    Ok(values.map(|value| OsStr::from_bytes(value).into()).collect())
}
