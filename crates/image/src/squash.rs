//! Turns a tar stream into a squashfs file, without unpacking it and without root.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::{self, BufWriter, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::{
    Quiet,
    pax::{Records, Tap},
    tool,
};

/// lz4 costs a guest next to nothing, and halves what is uploaded and read. Fixed times make the result repeatable.
pub(crate) const OPTIONS: &str = "-comp lz4 -Xhc -noX -b 64K -root-mode 755 -root-uid 0 -root-gid 0 -root-time 0 \
                                  -mkfs-time 0 -exit-on-error -quiet -no-progress -mem 256M";
const MAX_ENTRIES: usize = 5_000_000;
pub(crate) const MAX_BYTES: u64 = 64 << 30;

/// Writes `image`, and returns every path in it, without a leading `/` or `./`.
pub(crate) fn convert(tarball: impl Read, image: &Path) -> Result<BTreeSet<PathBuf>> {
    let (reader, writer) = io::pipe()?;
    let mut command = tool::SQFSTAR.command()?;
    // sqfstar refuses this variable together with its options for times.
    command.args(OPTIONS.split_whitespace()).arg(image).env_remove("SOURCE_DATE_EPOCH");
    command.stdin(reader).stdout(Stdio::null());
    let packer = thread::spawn(|| tool::run(command, Duration::from_secs(3600), &Quiet));
    let paths = normalise(tarball, BufWriter::with_capacity(1 << 20, writer), MAX_ENTRIES);
    let packed = packer.join().ok().context("can't run sqfstar")?;
    // When one side fails so does the other; report the one that failed first.
    let broken = |error: &anyhow::Error| {
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match paths {
        Err(error) if broken(&error) => Err(packed.err().unwrap_or(error)),
        Err(error) => Err(error),
        Ok(paths) => packed.map(|()| paths),
    }
}

/// Rewrites the tarball in the one dialect that every release of sqfstar reads alike: plain relative names, and
/// each folder listed before what it holds (sqfstar would give an unlisted one to whoever runs it).
fn normalise(tarball: impl Read, out: impl Write, most_entries: usize) -> Result<BTreeSet<PathBuf>> {
    let mut out = tar::Builder::new(out);
    let (mut paths, mut bytes) = (BTreeSet::new(), 0u64);
    let tap = Tap::new(tarball);
    let mut archive = tar::Archive::new(&tap);
    let mut entries = archive.entries()?;
    while let Some((mut entry, records)) = tap.next(&mut entries).context("the tarball is damaged")? {
        let kind = entry.header().entry_type();
        let path = relative(&records.get("path").map_or(entry.path_bytes(), Into::into))?;
        bytes = bytes.saturating_add(entry.size());
        ensure!(bytes <= MAX_BYTES, "the tarball holds more than {} GiB", MAX_BYTES >> 30);
        let repeated = paths.contains(&path);
        ensure!(!repeated || kind.is_dir(), "the tarball holds {path:?} twice; unpack it and pack it again");
        if !(repeated || kind.is_pax_global_extensions() || path.as_os_str().is_empty()) {
            let unlisted = path.ancestors().skip(1).take_while(|p| *p != Path::new("") && !paths.contains(*p));
            for parent in unlisted.collect::<Vec<_>>().into_iter().rev() {
                out.append_data(&mut header(EntryType::Directory, 0o755), parent, io::empty())?;
                paths.insert(parent.to_owned());
            }
            copy(&mut entry, &records, &path, &paths, &mut out).with_context(|| format!("can't pack {path:?}"))?;
            paths.insert(path);
        }
        ensure!(paths.len() <= most_entries, "the tarball holds more than {most_entries} files");
        io::copy(&mut entry, &mut io::sink())?;
    }
    ensure!(!paths.is_empty(), "the tarball is empty");
    out.into_inner()?.flush()?;
    // A decompressor checks its checksum only at the end of its input.
    io::copy(&mut archive.into_inner().take(1 << 30), &mut io::sink()).context("the tarball is damaged")?;
    Ok(paths)
}

fn copy(
    entry: &mut tar::Entry<impl Read>,
    records: &Records,
    path: &Path,
    earlier: &BTreeSet<PathBuf>,
    out: &mut tar::Builder<impl Write>,
) -> Result<()> {
    let sparse = records.keys().any(|key| key.starts_with("GNU.sparse."));
    ensure!(!sparse, "it is a sparse file in pax form; pack it without --sparse");
    // squashfs has no place for the other namespaces.
    let spaces = ["SCHILY.xattr.user.", "SCHILY.xattr.trusted.", "SCHILY.xattr.security."];
    let attributes = records.iter().filter(|(key, _)| spaces.iter().any(|space| key.starts_with(space)));
    let mut kept: Vec<_> = attributes.map(|(key, value)| (key.as_str(), value.as_slice())).collect();

    let old = entry.header();
    let mut new = header(old.entry_type(), old.mode()? & 0o7777);
    let id = |key, plain: io::Result<u64>| -> Result<u64> {
        let id = records.get(key).map_or(plain.ok(), |text| str::from_utf8(text).ok()?.parse().ok());
        id.filter(|&id| id < u32::MAX.into()).with_context(|| format!("its {key} is not a 32-bit number"))
    };
    new.set_uid(id("uid", old.uid())?);
    new.set_gid(id("gid", old.gid())?);
    let target = records.get("linkpath").cloned().or(entry.link_name_bytes().map(Into::into)).unwrap_or_default();
    // Setting a link's target as a path would tidy it, and it must keep its exact text.
    if old.entry_type().is_symlink() && new.set_link_name_literal(&target).is_err() {
        kept.push(("linkpath", &target));
    }
    out.append_pax_extensions(kept)?;
    new.set_mtime(old.mtime()?.min(u32::MAX.into()));
    match old.entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            new.set_entry_type(EntryType::Regular);
            new.set_size(entry.size());
            let mut data = entry.take(new.size()?);
            out.append_data(&mut new, path, &mut data)?;
            ensure!(data.limit() == 0, "the tarball ends in the middle of it");
        }
        EntryType::Link => {
            let target = relative(&target)?;
            ensure!(earlier.contains(&target), "it links to {target:?}, which is not before it");
            out.append_link(&mut new, path, target)?;
        }
        EntryType::Char | EntryType::Block => {
            new.set_device_major(old.device_major()?.unwrap_or(0))?;
            new.set_device_minor(old.device_minor()?.unwrap_or(0))?;
            out.append_data(&mut new, path, io::empty())?;
        }
        EntryType::Directory | EntryType::Fifo | EntryType::Symlink => out.append_data(&mut new, path, io::empty())?,
        other => bail!("it is of the unknown kind {other:?}"),
    }
    Ok(())
}

/// Has no owner's name, which sqfstar would look up among this machine's users.
fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn relative(name: &[u8]) -> Result<PathBuf> {
    ensure!(name.len() < 4096, "the tarball holds a path of over 4095 bytes");
    let path = Path::new(OsStr::from_bytes(name));
    ensure!(!path.components().any(|part| part == Component::ParentDir), "the tarball's {path:?} has `..` in it");
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tarball_has_only_so_many_files_with_the_folders_that_it_implies() {
        let mut tarball = tar::Builder::new(Vec::new());
        for path in ["a", "b/c"] {
            tarball.append_data(&mut header(EntryType::Regular, 0o644), path, io::empty()).unwrap();
        }
        let tarball = tarball.into_inner().unwrap();
        assert_eq!(normalise(&tarball[..], io::sink(), 3).unwrap().len(), 3);
        assert_eq!(
            normalise(&tarball[..], io::sink(), 2).unwrap_err().to_string(),
            "the tarball holds more than 2 files"
        );
    }
}
