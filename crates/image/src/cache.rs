//! The folder of downloads and built images. An entry is either complete or absent.

use std::{
    env,
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

use crate::Report;

/// Longer than any build may take.
const LOCK_DEADLINE: Duration = Duration::from_secs(2 * 3600);

/// Safe to use from several processes at once.
#[derive(Debug, Clone)]
pub struct Cache {
    root: PathBuf,
    /// A folder of entries that were installed with Sandtree. They are used in place of the cache's own.
    bundle: Option<PathBuf>,
}

impl Cache {
    /// In `SANDTREE_CACHE`, or `default`, or `~/.cache/sandtree`. For a program in `PREFIX/bin`, the bundle is
    /// `PREFIX/lib/sandtree/bundle`.
    pub fn from_env(default: Option<&Path>) -> Result<Self> {
        let chosen = env::var_os("SANDTREE_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = match chosen.or(default.map(Into::into)) {
            Some(path) => path,
            None => env::home_dir().context("set SANDTREE_CACHE or HOME")?.join(".cache/sandtree"),
        };
        let bundle = env::current_exe()?.ancestors().nth(2).map(|prefix| prefix.join("lib/sandtree/bundle"));
        Ok(Self { root: std::path::absolute(root)?, bundle })
    }

    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), bundle: None }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The entry's folder, if it is in the bundle or has been built.
    pub fn get(&self, name: &str) -> Option<PathBuf> {
        self.bundled(name).or_else(|| Some(self.root.join(name)).filter(|path| path.is_dir()))
    }

    pub(crate) fn bundled(&self, name: &str) -> Option<PathBuf> {
        Some(self.bundle.as_ref()?.join(name)).filter(|path| path.is_dir())
    }

    /// Of the entries whose names start with `prefix`.
    pub(crate) fn newest(&self, prefix: &str) -> Option<PathBuf> {
        let entries = fs::read_dir(&self.root).ok()?.flatten();
        let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        matching.max_by_key(|entry| entry.metadata().and_then(|file| file.modified()).ok()).map(|entry| entry.path())
    }

    /// The entry's folder. If there is none, `build` fills an empty one, while other callers wait for it.
    pub fn entry(&self, name: &str, report: &dyn Report, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        if let Some(path) = self.get(name) {
            return Ok(path);
        }
        let _lock = self.lock(name, report)?;
        if let Some(path) = self.get(name) {
            return Ok(path);
        }
        let (partial, path) = (self.root.join(format!(".{name}.partial")), self.root.join(name));
        if partial.exists() {
            fs::remove_dir_all(&partial).with_context(|| format!("can't remove {}", partial.display()))?;
        }
        fs::create_dir(&partial)?;
        if let Err(error) = build(&partial).and_then(|()| Ok(sync_tree(&partial)?)) {
            let _ = fs::remove_dir_all(&partial);
            return Err(error);
        }
        fs::rename(&partial, &path)?;
        Ok(path)
    }

    fn lock(&self, name: &str, report: &dyn Report) -> Result<File> {
        let file = fs::create_dir_all(&self.root)
            .and_then(|()| File::create(self.root.join(format!(".{name}.lock"))))
            .with_context(|| format!("can't write to the cache {}; SANDTREE_CACHE moves it", self.root.display()))?;
        let start = Instant::now();
        let mut reported = false;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error).context("can't lock the cache"),
                Err(TryLockError::WouldBlock) if start.elapsed() > LOCK_DEADLINE => {
                    bail!("another process has been building {name} in {} for two hours", self.root.display())
                }
                Err(TryLockError::WouldBlock) => {}
            }
            if !std::mem::replace(&mut reported, true) {
                report.step(&format!("Waiting for another process to build {name}"));
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Without this, a power cut could leave a complete-looking entry with empty files.
fn sync_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            sync_tree(&entry.path())?;
        } else {
            File::open(entry.path())?.sync_all()?;
        }
    }
    File::open(folder)?.sync_all()
}

/// An entry's name, which changes with anything that it is built from.
pub(crate) fn key(prefix: &str, inputs: &[&str]) -> String {
    let mut hash = Sha256::new();
    for input in inputs {
        hash.update(input.len().to_le_bytes());
        hash.update(input);
    }
    format!("{prefix}-{}", hex::encode(&hash.finalize()[..8]))
}

/// The name of an entry that is made from a distribution's packages. Each version of Sandtree builds it again, and so
/// gets their security updates.
pub(crate) fn for_this_version(key: &str) -> String {
    format!("{key}-{}", env!("CARGO_PKG_VERSION"))
}

/// A file's SHA-256 in hex.
pub fn sha256(path: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    File::open(path)
        .and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hash))
        .with_context(|| format!("can't read {}", path.display()))?;
    Ok(hex::encode(hash.finalize()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;
    use crate::Quiet;

    #[test]
    fn callers_who_ask_at_once_share_one_build() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, builds) = (Cache::at(folder.path()), AtomicU32::new(0));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let entry = cache.entry("thing", &Quiet, |into| {
                        builds.fetch_add(1, Ordering::SeqCst);
                        thread::sleep(Duration::from_millis(50));
                        Ok(fs::write(into.join("file"), "whole")?)
                    });
                    assert_eq!(fs::read(entry.unwrap().join("file")).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn an_entry_of_the_bundle_is_never_built() {
        let (root, bundle) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(bundle.path().join("thing")).unwrap();
        let cache = Cache { root: root.path().into(), bundle: Some(bundle.path().into()) };
        assert_eq!(cache.entry("thing", &Quiet, |_| bail!("no network")).unwrap(), bundle.path().join("thing"));
        assert_eq!(cache.entry("other", &Quiet, |_| Ok(())).unwrap(), root.path().join("other"));
    }

    #[test]
    fn an_earlier_versions_entry_is_not_this_ones_but_can_be_found() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path());
        let earlier = cache.entry("kernel-1-0.0.1", &Quiet, |_| Ok(())).unwrap();
        assert_eq!(cache.get(&for_this_version("kernel-1")), None);
        assert_eq!([cache.newest("kernel-"), cache.newest("image-")], [Some(earlier), None]);
    }

    #[test]
    fn a_failed_or_killed_build_leaves_nothing_in_the_next() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path());
        let failed = cache.entry("thing", &Quiet, |into| {
            fs::write(into.join("half"), "")?;
            bail!("no network")
        });
        assert!(failed.is_err() && cache.get("thing").is_none());

        fs::create_dir_all(folder.path().join(".thing.partial/left")).unwrap();
        let entry = cache.entry("thing", &Quiet, |_| Ok(())).unwrap();
        assert_eq!(fs::read_dir(entry).unwrap().count(), 0);
    }
}
