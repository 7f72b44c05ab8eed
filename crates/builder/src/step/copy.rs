//! COPY and ADD: gathers the sources, and puts them in the sandbox.

use std::{
    cell::Cell,
    io::{BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result, bail, ensure};
use futures::TryStreamExt;
use sandtree_client::{Bytes, Files, Sandbox, Stream, proto::FileKind};
use sandtree_image::layer;

use super::{
    context::{self, BuildContext},
    ignore::{has_wildcard, wildcard},
    payload::{Item, Kind, Payload, is_archive},
};
use crate::{error, image::ImageConfig, job::Job, limits, source::normalize};

/// Holds a Dockerfile's cache mounts between steps. It is never copied.
pub const CACHES_FOLDER: &str = "/.sandtree-caches";
const ACCOUNTS_BYTES: u64 = 4 << 20;

/// Where files go, and as whose.
#[derive(Debug)]
pub struct Destination {
    /// Absolute.
    path: String,
    /// It ends in a slash.
    is_folder: bool,
    owner: Option<String>,
    mode: Option<u32>,
}

impl Destination {
    pub fn new(config: &ImageConfig, path: &str, owner: Option<String>, mode: Option<u32>) -> Self {
        let is_folder = path.ends_with('/') || path == "." || path.ends_with("/.");
        Self { path: config.resolve(path), is_folder, owner, mode }
    }
}

pub fn new_payload(job: &Job) -> Result<Payload<'_>> {
    Ok(Payload::new(job.scratch_file()?.into_file(), Box::new(|| job.check_cancelled())))
}

/// The paths that a source stands for. Only one with a wildcard needs `names`, and only that may match nothing.
fn expand(source: &str, mut names: impl FnMut(&str) -> Result<Vec<String>>) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in normalize(source).iter().map(|part| part.display().to_string()) {
        let mut longer = Vec::new();
        for path in paths {
            if has_wildcard(&part) {
                let (pattern, all) = (wildcard(&part)?, names(&path.display().to_string())?);
                longer.extend(
                    all.iter().filter(|name| **name == part || pattern.is_match(name)).map(|name| path.join(name)),
                );
            } else {
                longer.push(path.join(&part));
            }
            ensure!(longer.len() <= limits::ENTRIES, "{source:?} matches more than {} files", limits::ENTRIES);
        }
        paths = longer;
    }
    Ok(paths)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// With `unpack`, a tar archive stands for what it holds.
pub fn from_context(
    job: &Job,
    context: &mut BuildContext,
    source: &str,
    unpack: bool,
    payload: &mut Payload,
) -> Result<()> {
    for path in expand(source, |folder| context.names(folder))? {
        let entry = match context.find(&path.display().to_string())? {
            Some(entry) => entry,
            None if has_wildcard(source) => continue,
            None => bail!(error::invalid(format!("the context has no {source:?}, or .dockerignore leaves it out"))),
        };
        if entry.kind() == FileKind::Folder {
            payload.needs_folder = true;
            context.add_folder(&entry.path, payload)?;
            continue;
        }
        let item = context::item(&entry, &name_of(&path)).with_context(|| format!("{path:?} is no regular file"))?;
        ensure!(entry.size <= limits::LAYER_BYTES, "{path:?} is larger than {} GiB", limits::LAYER_BYTES >> 30);
        let (mut file, mut plain) = (job.scratch_file()?, job.scratch_file()?);
        context.read(&entry, &mut file)?;
        if unpack
            && layer::decompress(file.reopen()?, &mut plain, &|| job.check_cancelled()).is_ok()
            && is_archive(plain.as_file())
        {
            payload.needs_folder = true;
            payload.push_archive(BufReader::new(plain.reopen()?)).with_context(|| format!("can't unpack {path:?}"))?;
        } else if unpack && [".tar.xz", ".txz", ".tar.bz2", ".tbz2"].iter().any(|end| entry.path.ends_with(end)) {
            bail!(error::invalid(format!(
                "ADD unpacks only plain, gzip and zstd archives; COPY {path:?}, and use RUN"
            )));
        } else {
            payload.push(item)?;
            std::io::copy(&mut file.reopen()?, payload)?;
        }
    }
    Ok(())
}

/// As from a context that is packed in `archive`, a file of the build's source.
pub fn from_archive(job: &Job, archive: &str, source: &str, payload: &mut Payload) -> Result<()> {
    let mut context = BuildContext::open(job, Some(b""))?;
    let entry = context.find(archive)?.filter(|entry| entry.kind() == FileKind::File);
    let entry = entry.ok_or_else(|| error::invalid(format!("the build's source has no file {archive:?}")))?;
    ensure!(entry.size <= limits::LAYER_BYTES, "{archive:?} is larger than {} GiB", limits::LAYER_BYTES >> 30);
    let (mut file, mut plain) = (job.scratch_file()?, job.scratch_file()?);
    context.read(&entry, &mut file)?;
    layer::decompress(file.reopen()?, &mut plain, &|| job.check_cancelled())?;
    add_matches(BufReader::new(plain.reopen()?), source, payload)
}

/// Adds the files of a plain tar archive that `source` matches, and the contents of the folders that it matches.
fn add_matches(tar: impl Read, source: &str, payload: &mut Payload) -> Result<()> {
    ensure!(source.len() <= limits::PATTERN_BYTES, "a source has over {} bytes", limits::PATTERN_BYTES);
    let (pattern, found_folder) = (normalize(source), Cell::new(false));
    // A name such as `[a` is no pattern, and matches only itself.
    let parts: Vec<_> = pattern.iter().map(|part| (part, wildcard(&part.to_string_lossy()).ok())).collect();
    payload.push_selected(tar, |path, is_folder| {
        let mut names = path.iter();
        for (part, wildcard) in &parts {
            names.next().filter(|name| name == part || wildcard.as_ref().is_some_and(|it| it.is_match(name)))?;
        }
        if is_folder || names.as_path() != "" {
            found_folder.set(true);
            return Some(names.as_path().into());
        }
        path.file_name().map(PathBuf::from)
    })?;
    payload.needs_folder = found_folder.get() || payload.items.len() > 1;
    ensure!(payload.needs_folder || !payload.items.is_empty(), error::invalid(format!("no file matches {source:?}")));
    Ok(())
}

fn add_archive(job: &Job, mut chunks: Stream<Bytes>, payload: &mut Payload) -> Result<()> {
    let mut archive = job.scratch_file()?;
    while let Some(chunk) = job.call(chunks.try_next())? {
        archive.write_all(&chunk)?;
        job.check_cancelled()?;
    }
    payload.push_archive(BufReader::new(archive.reopen()?))
}

pub fn from_snapshot(job: &Job, files: &Files, source: &str, payload: &mut Payload) -> Result<()> {
    let names = |folder: &str| {
        let entries = job.find_file(files.list(&format!("/{folder}")))?.unwrap_or_default();
        Ok(entries
            .iter()
            .filter(|entry| entry.path != CACHES_FOLDER)
            .map(|entry| name_of(entry.path.as_ref()))
            .collect())
    };
    for relative in expand(source, names)? {
        let path = format!("/{}", relative.display());
        let info = match job.find_file(files.stat_target(&path))? {
            Some(info) => info,
            None if has_wildcard(source) => continue,
            None => bail!(error::invalid(format!("the stage or image has no {path:?}"))),
        };
        if info.kind() != FileKind::Folder {
            add_archive(job, job.call(files.download_file_archive(&path))?, payload)?;
        } else if path == "/" {
            // The caches and what the kernel has mounted are no part of the stage.
            for entry in job.call(files.list("/"))? {
                if !["/proc", "/sys", "/dev", CACHES_FOLDER].contains(&&*entry.path) {
                    add_entry(job, files, entry, payload)?;
                }
            }
        } else {
            add_folder(job, files, &path, payload)?;
        }
    }
    Ok(())
}

fn add_folder(job: &Job, files: &Files, path: &str, payload: &mut Payload) -> Result<()> {
    payload.needs_folder = true;
    add_archive(job, job.call(files.download_archive(path))?, payload)
}

/// Adds one name of the root, with all that is under it.
fn add_entry(job: &Job, files: &Files, entry: sandtree_client::proto::FileInfo, payload: &mut Payload) -> Result<()> {
    let (name, owner) = (normalize(&entry.path), (entry.uid.into(), entry.gid.into()));
    let item = |kind| Item { path: name.clone(), kind, mode: entry.mode, owner, modified: now(), ..Item::default() };
    payload.needs_folder = true;
    match entry.kind() {
        FileKind::Link => payload.push(item(Kind::Link(entry.link_target.clone().into()))),
        FileKind::File => from_snapshot(job, files, &entry.path, payload),
        FileKind::Folder => {
            payload.push(item(Kind::Folder))?;
            let first = payload.items.len();
            add_folder(job, files, &entry.path, payload)?;
            payload.items[first..].iter_mut().for_each(|item| *item = under(&name, std::mem::take(item)));
            Ok(())
        }
        _ => Ok(()),
    }
}

fn under(folder: &Path, item: Item) -> Item {
    let kind = if let Kind::HardLink(target) = &item.kind { Kind::HardLink(folder.join(target)) } else { item.kind };
    Item { path: folder.join(item.path), kind, ..item }
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// `USER` or `USER:GROUP`, by name or by number.
fn owner_ids(job: &Job, files: &Files, owner: &str) -> Result<(u64, u64)> {
    let look_up = |file: &str, name: &str| -> Result<(u64, u64)> {
        if let Some(id) = name.parse::<u32>().ok().or((name == "root").then_some(0)) {
            return Ok((id.into(), id.into()));
        }
        let text = job.find_file(files.clone().limit_bytes(ACCOUNTS_BYTES).read(file))?.unwrap_or_default();
        let found = String::from_utf8_lossy(&text).lines().find_map(|line| {
            let mut fields = line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(str::parse::<u32>);
            let id = fields.next()?.ok()?;
            Some((id.into(), fields.next().and_then(Result::ok).unwrap_or(id).into()))
        });
        found.with_context(|| format!("{file} has no {name:?}"))
    };
    match owner.split_once(':').unwrap_or((owner, "")) {
        (user, "") => look_up("/etc/passwd", user),
        (user, group) => Ok((look_up("/etc/passwd", user)?.0, look_up("/etc/group", group)?.0)),
    }
}

/// Each folder on the way that is missing becomes the user's. Gives those, the deepest first.
pub fn make_folder(job: &Job, sandbox: &Sandbox, path: &str, user: &str) -> Result<Vec<String>> {
    let (files, mut missing) = (sandbox.files().user("0"), Vec::new());
    for folder in Path::new(path).ancestors().map(|folder| folder.display().to_string()) {
        if job.find_file(files.stat_target(&folder))?.is_some() {
            break;
        }
        missing.push(folder);
    }
    for folder in missing.iter().rev() {
        job.call(files.make_folder(folder, None))?;
        job.call(files.set_owner(folder, user))?;
    }
    Ok(missing)
}

pub fn put(job: &Job, sandbox: &Sandbox, payload: Payload, to: &Destination) -> Result<()> {
    let files = sandbox.files().user("0");
    let kind_of = |path: &Path| {
        Ok::<_, anyhow::Error>(job.find_file(files.stat_target(&format!("/{}", path.display())))?.map(|it| it.kind()))
    };
    let (path, owner) =
        (normalize(&to.path), to.owner.as_deref().map(|owner| owner_ids(job, &files, owner)).transpose()?);
    let into_folder = to.is_folder || payload.needs_folder || kind_of(&path)? == Some(FileKind::Folder);
    if !into_folder && payload.items.len() > 1 {
        bail!(error::invalid("with several sources, the destination must end in a slash"));
    }
    let mut missing = Vec::new();
    for folder in path.ancestors().skip(usize::from(!into_folder)) {
        if kind_of(folder)?.is_some() {
            break;
        }
        let owner = owner.unwrap_or_default();
        missing.insert(
            0,
            Item { path: folder.into(), kind: Kind::Folder, mode: 0o755, owner, modified: now(), ..Item::default() },
        );
    }
    let place = |item: Item| {
        let item = Item { owner: owner.unwrap_or(item.owner), mode: to.mode.unwrap_or(item.mode), ..item };
        if into_folder { under(&path, item) } else { Item { path: path.clone(), ..item } }
    };
    let mut archive = job.scratch_file()?;
    payload.pack(missing, place, BufWriter::new(&mut archive))?;
    job.call(files.upload_archive_with_owners(tokio::fs::File::from_std(archive.reopen()?), "/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_in_an_archive_is_a_folders_contents_or_the_files_that_it_matches() {
        let mut archive = tar::Builder::new(Vec::new());
        for path in ["app/", "app/main", "app/in/deep", "a.cfg", "b.cfg", "[id", "empty/"] {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(if path.ends_with('/') {
                tar::EntryType::Directory
            } else {
                tar::EntryType::Regular
            });
            header.set_size(0);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            archive.append_data(&mut header, path, std::io::empty()).unwrap();
        }
        let archive = archive.into_inner().unwrap();
        let copied = |source| {
            let mut payload = Payload::new(tempfile::tempfile().unwrap(), Box::new(|| Ok(())));
            add_matches(&archive[..], source, &mut payload)?;
            let paths: Vec<_> = payload.items.iter().map(|item| item.path.display().to_string()).collect();
            anyhow::Ok((paths.join(" "), payload.needs_folder))
        };
        for (source, paths, needs_folder) in [
            ("./app/", "main in/deep", true),
            ("app/in/deep", "deep", false),
            ("app/*", "main deep", true),
            ("*.cfg", "a.cfg b.cfg", true),
            ("[id", "[id", false),
            ("empty", "", true),
            (".", "app app/main app/in/deep a.cfg b.cfg [id empty", true),
        ] {
            assert_eq!(copied(source).unwrap(), (paths.into(), needs_folder), "{source}");
        }
        assert_eq!(copied("*.py").unwrap_err().to_string(), "no file matches \"*.py\"");
    }

    #[test]
    fn a_wildcard_stays_within_one_name() {
        let names = |folder: &str| {
            Ok(if folder.is_empty() { ["a1", "a2", "b"] } else { ["x.py", "y.txt", "[z].py"] }.map(String::from).into())
        };
        assert_eq!(expand("./a?/*.txt", names).unwrap(), ["a1/y.txt", "a2/y.txt"].map(PathBuf::from));
        assert_eq!(expand("b/[z].py", names).unwrap(), [PathBuf::from("b/[z].py")]);
        assert_eq!((expand("*.py", names).unwrap().len(), expand("../c", names).unwrap()), (0, vec!["c".into()]));
    }
}
