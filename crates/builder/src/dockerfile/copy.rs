//! COPY and ADD: gathers the sources, and puts them in the sandbox.

use std::{
    io::{BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result, bail, ensure};
use futures::TryStreamExt;
use sandtree_client::{Bytes, Files, Sandbox, Stream, proto::FileKind};
use sandtree_image::layer;

use super::{
    caches,
    context::{self, Context},
    ignore::{has_wildcard, wildcard},
    payload::{Item, Kind, Payload, is_archive},
};
use crate::{failure, job::Job, limits, source::tidy};

const ACCOUNTS_BYTES: u64 = 4 << 20;

/// Where files go, and as whose.
#[derive(Debug)]
pub struct Destination {
    /// Absolute.
    pub path: String,
    /// It ends in a slash.
    pub is_folder: bool,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

pub fn new_payload(job: &Job) -> Result<Payload<'_>> {
    Ok(Payload::new(job.scratch_file()?.into_file(), Box::new(|| job.carry_on())))
}

/// The paths that a source stands for. Only one with a wildcard needs `names`, and only that may match nothing.
fn expand(source: &str, mut names: impl FnMut(&str) -> Result<Vec<String>>) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in tidy(source).iter().map(|part| part.display().to_string()) {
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
pub fn from_context(job: &Job, context: &mut Context, source: &str, unpack: bool, payload: &mut Payload) -> Result<()> {
    for path in expand(source, |folder| context.names(folder))? {
        let entry = match context.find(&path.display().to_string())? {
            Some(entry) => entry,
            None if has_wildcard(source) => continue,
            None => bail!(failure::invalid(format!("the context has no {source:?}, or .dockerignore leaves it out"))),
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
            && layer::decompress(file.reopen()?, &mut plain, &|| job.carry_on()).is_ok()
            && is_archive(plain.as_file())
        {
            payload.needs_folder = true;
            payload.push_archive(BufReader::new(plain.reopen()?)).with_context(|| format!("can't unpack {path:?}"))?;
        } else if unpack && [".tar.xz", ".txz", ".tar.bz2", ".tbz2"].iter().any(|end| entry.path.ends_with(end)) {
            bail!(failure::invalid(format!(
                "ADD unpacks only plain, gzip and zstd archives; COPY {path:?}, and use RUN"
            )));
        } else {
            payload.push(item)?;
            std::io::copy(&mut file.reopen()?, payload)?;
        }
    }
    Ok(())
}

fn add_archive(job: &Job, mut chunks: Stream<Bytes>, payload: &mut Payload) -> Result<()> {
    let mut archive = job.scratch_file()?;
    while let Some(chunk) = job.call(chunks.try_next())? {
        archive.write_all(&chunk)?;
        job.carry_on()?;
    }
    payload.push_archive(BufReader::new(archive.reopen()?))
}

pub fn from_snapshot(job: &Job, files: &Files, source: &str, payload: &mut Payload) -> Result<()> {
    let names = |folder: &str| {
        let entries = job.find_file(files.list(&format!("/{folder}")))?.unwrap_or_default();
        Ok(entries
            .iter()
            .filter(|entry| entry.path != caches::FOLDER)
            .map(|entry| name_of(entry.path.as_ref()))
            .collect())
    };
    for relative in expand(source, names)? {
        let path = format!("/{}", relative.display());
        let info = match job.find_file(files.stat_target(&path))? {
            Some(info) => info,
            None if has_wildcard(source) => continue,
            None => bail!(failure::invalid(format!("the stage or image has no {path:?}"))),
        };
        if info.kind() != FileKind::Folder {
            add_archive(job, job.call(files.download_file_archive(&path))?, payload)?;
        } else if path == "/" {
            // The caches and what the kernel has mounted are no part of the stage.
            for entry in job.call(files.list("/"))? {
                if !["/proc", "/sys", "/dev", caches::FOLDER].contains(&&*entry.path) {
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
    let (name, owner) = (tidy(&entry.path), (entry.uid.into(), entry.gid.into()));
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
fn ids(job: &Job, files: &Files, owner: &str) -> Result<(u64, u64)> {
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

pub fn put(job: &Job, sandbox: &Sandbox, payload: Payload, to: &Destination) -> Result<()> {
    let files = sandbox.files().user("0");
    let kind_of = |path: &Path| {
        Ok::<_, anyhow::Error>(job.find_file(files.stat_target(&format!("/{}", path.display())))?.map(|it| it.kind()))
    };
    let (path, owner) = (tidy(&to.path), to.owner.as_deref().map(|owner| ids(job, &files, owner)).transpose()?);
    let into_folder = to.is_folder || payload.needs_folder || kind_of(&path)? == Some(FileKind::Folder);
    if !into_folder && payload.items.len() > 1 {
        bail!(failure::invalid("with several sources, the destination must end in a slash"));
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
    fn a_wildcard_stays_within_one_name() {
        let names = |folder: &str| {
            Ok(if folder.is_empty() { ["a1", "a2", "b"] } else { ["x.py", "y.txt", "[z].py"] }.map(String::from).into())
        };
        assert_eq!(expand("./a?/*.txt", names).unwrap(), ["a1/y.txt", "a2/y.txt"].map(PathBuf::from));
        assert_eq!(expand("b/[z].py", names).unwrap(), [PathBuf::from("b/[z].py")]);
        assert_eq!((expand("*.py", names).unwrap().len(), expand("../c", names).unwrap()), (0, vec!["c".into()]));
    }
}
