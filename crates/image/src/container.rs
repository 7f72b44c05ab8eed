//! The container engine's programs: crun and CRIU out of Debian's packages, and the guest agent. Each set is a tar
//! archive with its libraries and their loader, so that it runs on any host and over any image.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{Cache, Distribution, Report, Sources, cache, elf, tool};

/// With the Debian package of the same name.
const PROGRAMS: [(&str, &str); 2] = [("criu", "usr/sbin/criu"), ("crun", "usr/bin/crun")];
/// Earlier ones fail on recent kernels.
const OLDEST_CRIU: (u32, u32) = (4, 2);
const ENTRY: &str = "container";
const ARCHIVE: &str = "container-tools.tar";
const LOADER: &str = "ld.so";

/// A cache entry.
#[derive(Debug, Clone)]
pub struct ContainerTools {
    folder: PathBuf,
}

impl ContainerTools {
    /// Those for this version of Sandtree, if they need no download.
    pub fn cached(cache: &Cache) -> Option<Self> {
        cache.get(&key()).map(|folder| Self { folder })
    }

    /// Those that were fetched last, by whichever version of Sandtree.
    pub fn of_any_version(cache: &Cache) -> Option<Self> {
        cache.newest(&format!("{ENTRY}-")).map(|folder| Self { folder })
    }

    /// Downloads the packages, unless they are cached. If that fails after an upgrade, the earlier ones are used.
    pub fn fetch(cache: &Cache, sources: Sources, report: &dyn Report) -> Result<Self> {
        let fetched = cache.entry(&key(), report, |into| {
            report.step("Fetching crun and CRIU from Debian");
            // Not in the cache, whose path may hold characters that apt's configuration can't.
            let scratch = tempfile::tempdir()?;
            let (tree, debian) = (scratch.path().join("tree"), Distribution::debian_14(sources));
            debian.extract(&PROGRAMS.map(|(name, _)| name), &tree, report).context("can't fetch crun and CRIU")?;
            Ok(fs::write(into.join(ARCHIVE), archive(&tools_in(&tree)?)?)?)
        });
        fetched.map(|folder| Self { folder }).or_else(|error| {
            let Some(earlier) = Self::of_any_version(cache) else { return Err(error) };
            report.note(&format!("Sandboxes keep the CRIU of an earlier version until the next start: {error:#}"));
            Ok(earlier)
        })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn archive(&self) -> PathBuf {
        self.folder.join(ARCHIVE)
    }
}

fn key() -> String {
    cache::for_this_version(&cache::key(ENTRY, &PROGRAMS.map(|(_, path)| path)))
}

type Files = BTreeMap<String, Vec<u8>>;

fn tools_in(tree: &Path) -> Result<Files> {
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    let loader = libraries.join("ld-linux-x86-64.so.2");
    let (mut files, mut versions) =
        (Files::from([(LOADER.into(), without_preloading(fs::read(&loader)?))]), Vec::new());
    for (name, path) in PROGRAMS {
        let run = |before: &[&str], after: &[&str]| {
            let mut command = Command::new(&loader);
            command.env_clear().arg("--library-path").arg(&libraries).args(before).arg(tree.join(path)).args(after);
            tool::output(command)
        };
        for (name, file) in elf::libraries(&run(&["--list"], &[])?)?.into_iter().chain([(name.into(), tree.join(path))])
        {
            files.insert(name, fs::read(file)?);
        }
        // Each ends its first line with the number.
        let said = String::from_utf8_lossy(&run(&[], &["--version"])?).into_owned();
        versions.push(said.lines().next().and_then(|line| line.rsplit(' ').next()).unwrap_or_default().to_owned());
    }
    let mut numbers = versions[0].split('.').map(|number| number.parse().unwrap_or(0));
    let criu = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    ensure!(criu >= OLDEST_CRIU, "the archive has CRIU {}, which is too old", versions[0]);
    files.insert("version".into(), format!("crun {} and CRIU {}\n", versions[1], versions[0]).into());
    Ok(files)
}

/// The archive of the guest agent, with this machine's libraries.
pub(crate) fn agent_archive(agent: &Path) -> Result<Vec<u8>> {
    let read = |file: &Path| {
        fs::read(file).map_err(Into::into).and_then(elf::strip).with_context(|| format!("can't use {}", file.display()))
    };
    let mut ldd = tool::LDD.command()?;
    ldd.arg(agent).env_remove("LD_PRELOAD");
    let mut files = Files::from([(LOADER.into(), without_preloading(read(elf::LOADER.as_ref())?))]);
    for (name, file) in
        elf::libraries(&tool::output(ldd)?)?.into_iter().chain([("sandtree-guest".into(), agent.into())])
    {
        files.insert(name, read(&file)?);
    }
    archive(&files)
}

/// The loader would put the libraries that `/etc/ld.so.preload` names into the program, and they are built for another
/// C library. It has no option against that, so it is made to look for a file that can't exist.
fn without_preloading(mut loader: Vec<u8>) -> Vec<u8> {
    const NAMED: &[u8] = b"/etc/ld.so.preload\0";
    while let Some(at) = loader.windows(NAMED.len()).position(|bytes| bytes == NAMED) {
        loader[at..at + 4].copy_from_slice(b"/sys");
    }
    loader
}

/// The same files always give the same bytes, since a snapshot names the archive by its digest.
fn archive(files: &Files) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..])?;
    }
    Ok(archive.into_inner()?)
}
