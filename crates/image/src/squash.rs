//! Turns a tar stream into a squashfs file, without unpacking it and without root.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Component, Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::{
    Quiet,
    pax::{PaxReader, Records},
    tool,
};

/// lz4 costs a guest next to nothing, and halves what is uploaded and read. Fixed times make the result repeatable.
/// sqfstar can leave one of two nearly equal files unreadable, most likely through its search for duplicates.
pub(crate) const OPTIONS: &str = "-noI -noX -b 64K -root-mode 755 -root-uid 0 -root-gid 0 -mkfs-time 0 \
                                  -no-duplicates -exit-on-error -quiet -no-progress -mem 256M -comp lz4";
const MAX_ENTRIES: usize = 5_000_000;
pub(crate) const MAX_BYTES: u64 = 64 << 30;

/// Writes `image`, and returns every path in it, without a leading `/` or `./`.
pub(crate) fn convert(tarball: impl Read, image: &Path) -> Result<BTreeSet<PathBuf>> {
    pack(image, true, |out| normalise(tarball, out, MAX_ENTRIES))
}

/// Writes `image` from the tar stream that `write` makes. `high_compression` gains about a tenth, in ten times as long.
pub(crate) fn pack<T>(
    image: &Path,
    high_compression: bool,
    write: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let (reader, writer) = io::pipe()?;
    let mut command = tool::SQFSTAR.command()?;
    // sqfstar refuses this variable together with its options for times.
    command
        .args(OPTIONS.split_whitespace())
        .args(high_compression.then_some("-Xhc"))
        .arg(image)
        .env_remove("SOURCE_DATE_EPOCH");
    command.stdin(reader).stdout(Stdio::null());
    let packer = thread::spawn(|| tool::run(command, Duration::from_secs(3600), &Quiet));
    let mut out = BufWriter::with_capacity(1 << 20, writer);
    let written = write(&mut out).and_then(|result| Ok(out.flush().map(|()| result)?));
    drop(out);
    let packed = packer.join().ok().context("can't run sqfstar")?;
    // When one side fails so does the other; report the one that failed first.
    let broken = |error: &anyhow::Error| {
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    match written {
        Err(error) if broken(&error) => Err(packed.err().unwrap_or(error)),
        Err(error) => Err(error),
        Ok(result) => packed.and_then(|()| clear_root_time(image).context("can't date the image")).map(|()| result),
    }
}

/// sqfstar 4.5 dates the root now, whatever `-root-time` says, and an image is known by its digest. `-noI` leaves the
/// inodes uncompressed, in blocks of 8 KiB that each follow their length.
fn clear_root_time(image: &Path) -> io::Result<()> {
    const ROOT_INODE: u64 = 32;
    const INODE_TABLE: u64 = 64;
    const TIME_IN_INODE: u64 = 8;
    let file = File::options().read(true).write(true).open(image)?;
    let field = |at| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at).map(|()| u64::from_le_bytes(bytes))
    };
    let root = field(ROOT_INODE)?;
    let (block, time) = (field(INODE_TABLE)? + (root >> 16), (root & 0xffff) + TIME_IN_INODE);
    (time..time + 4).try_for_each(|at| file.write_all_at(&[0], block + 2 * (1 + at / 8192) + at))
}

/// Rewrites the tarball in the one dialect that every release of sqfstar reads alike: plain relative names, and
/// each folder listed before what it holds (sqfstar would give an unlisted one to whoever runs it).
fn normalise(tarball: impl Read, out: impl Write, max_entries: usize) -> Result<BTreeSet<PathBuf>> {
    let mut out = tar::Builder::new(out);
    let (mut paths, mut bytes) = (BTreeSet::new(), 0u64);
    let pax_reader = PaxReader::new(tarball);
    let mut archive = tar::Archive::new(&pax_reader);
    let mut entries = archive.entries()?;
    while let Some((mut entry, records)) = pax_reader.next(&mut entries).context("the tarball is damaged")? {
        let kind = entry.header().entry_type();
        let path = path_of(&entry, &records)?;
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
            let metadata =
                EntryMetadata::of(&entry, &records).and_then(|it| it.linked_to(|target| paths.contains(target)));
            let written = metadata.and_then(|it| it.write(&path, &mut entry, &mut out));
            written.with_context(|| format!("can't pack {path:?}"))?;
            paths.insert(path);
        }
        ensure!(paths.len() <= max_entries, "the tarball holds more than {max_entries} files");
        io::copy(&mut entry, &mut io::sink())?;
    }
    ensure!(!paths.is_empty(), "the tarball is empty");
    out.into_inner()?.flush()?;
    // A decompressor checks its checksum only at the end of its input.
    io::copy(&mut archive.into_inner().take(1 << 30), &mut io::sink()).context("the tarball is damaged")?;
    Ok(paths)
}

pub(crate) fn path_of(entry: &tar::Entry<impl Read>, records: &Records) -> Result<PathBuf> {
    relative(&records.get("path").map_or(entry.path_bytes(), Into::into))
}

/// An entry as sqfstar is to see it, but for its name and its content.
#[derive(Clone)]
pub(crate) struct EntryMetadata {
    header: Header,
    pub records: Vec<(String, Vec<u8>)>,
    /// Of a hard link.
    target: Option<PathBuf>,
    /// A symbolic link's target, if the header has no room for it.
    long_link: Option<Vec<u8>>,
}

impl EntryMetadata {
    /// Root's. As a character device it is a whiteout.
    pub fn plain(kind: EntryType) -> Self {
        let mut header = header(kind, 0o755);
        header.set_mtime(0);
        // These fail only for a kind of header that this is not.
        let _ = (header.set_device_major(0), header.set_device_minor(0));
        Self { header, records: Vec::new(), target: None, long_link: None }
    }

    pub fn of(entry: &tar::Entry<impl Read>, records: &Records) -> Result<Self> {
        let sparse = records.keys().any(|key| key.starts_with("GNU.sparse."));
        ensure!(!sparse, "it is a sparse file in pax form; pack it without --sparse");
        // squashfs has no place for the other namespaces, and overlayfs would act on its own.
        let spaces = ["SCHILY.xattr.user.", "SCHILY.xattr.trusted.", "SCHILY.xattr.security."];
        let mut kept = records.clone();
        kept.retain(|key, _| spaces.iter().any(|it| key.starts_with(it)) && !key.contains(".trusted.overlay."));

        let old = entry.header();
        let mut header = header(old.entry_type(), old.mode()? & 0o7777);
        let id = |key, plain: io::Result<u64>| -> Result<u64> {
            let id = records.get(key).map_or(plain.ok(), |text| str::from_utf8(text).ok()?.parse().ok());
            id.filter(|&id| id < u32::MAX.into()).with_context(|| format!("its {key} is not a 32-bit number"))
        };
        header.set_uid(id("uid", old.uid())?);
        header.set_gid(id("gid", old.gid())?);
        header.set_mtime(old.mtime()?.min(u32::MAX.into()));
        let link = records.get("linkpath").cloned().or(entry.link_name_bytes().map(Into::into)).unwrap_or_default();
        let (mut target, mut long_link) = (None, None);
        match old.entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                header.set_entry_type(EntryType::Regular);
                header.set_size(entry.size());
            }
            EntryType::Link => target = Some(relative(&link)?),
            // Setting a link's target as a path would tidy it, and it must keep its exact text.
            EntryType::Symlink if header.set_link_name_literal(&link).is_err() => long_link = Some(link),
            EntryType::Char | EntryType::Block => {
                header.set_device_major(old.device_major()?.unwrap_or(0))?;
                header.set_device_minor(old.device_minor()?.unwrap_or(0))?;
            }
            EntryType::Directory | EntryType::Fifo | EntryType::Symlink => {}
            other => bail!("it is of the unknown kind {other:?}"),
        }
        Ok(Self { header, records: kept.into_iter().collect(), target, long_link })
    }

    /// Fails for a hard link whose target is not yet written.
    pub fn linked_to(self, is_earlier: impl Fn(&Path) -> bool) -> Result<Self> {
        match &self.target {
            Some(target) if !is_earlier(target) => bail!("it links to {target:?}, which is not before it"),
            _ => Ok(self),
        }
    }

    pub fn write(mut self, path: &Path, content: impl Read, out: &mut tar::Builder<impl Write>) -> Result<()> {
        out.append_pax_extensions(self.records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
        if let Some(target) = self.target {
            return Ok(out.append_link(&mut self.header, path, target)?);
        }
        // From a pax record, sqfstar 4.5 would take the target without its leading `/`, `./` or `../`.
        if let Some(link) = self.long_link {
            let mut record = header(EntryType::GNULongLink, 0o644);
            record.set_size(link.len() as u64 + 1);
            out.append_data(&mut record, "@LongLink", link.as_slice().chain(&[0][..]))?;
        }
        let mut data = content.take(self.header.size()?);
        out.append_data(&mut self.header, path, &mut data)?;
        ensure!(data.limit() == 0, "the tarball ends in the middle of it");
        Ok(())
    }
}

/// Has no owner's name, which sqfstar would look up among this machine's users.
pub(crate) fn header(kind: EntryType, mode: u32) -> Header {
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
    fn the_root_has_no_date_wherever_its_inode_lies() {
        // These inodes take 24 bytes and the link's target, so that the root's crosses the end of a block.
        for length in (1..60).step_by(3) {
            let folder = tempfile::tempdir().unwrap();
            let mut tarball = tar::Builder::new(Vec::new());
            for (name, length) in [("a", 4030), ("b", 4030), ("c", length)] {
                tarball.append_link(&mut header(EntryType::Symlink, 0o777), name, "x".repeat(length)).unwrap();
            }
            let image = folder.path().join("image");
            convert(&tarball.into_inner().unwrap()[..], &image).unwrap();
            let listed = std::process::Command::new("unsquashfs").arg("-lln").arg(image).env("TZ", "UTC").output();
            let listed = String::from_utf8(listed.unwrap().stdout).unwrap();
            let lines: Vec<_> = listed.lines().collect();
            assert!(lines.len() == 4 && lines[0].starts_with("drwxr-xr-x 0/0"), "{listed}");
            assert!(lines[0].ends_with("1970-01-01 00:00 squashfs-root"), "{listed}");
        }
    }

    #[test]
    fn files_that_start_alike_share_no_blocks() {
        let (folder, mut tarball) = (tempfile::tempdir().unwrap(), tar::Builder::new(Vec::new()));
        let text = (0..100_000).flat_map(|number: u32| number.to_le_bytes()).collect::<Vec<_>>();
        let mut size_with = |name: &str, content: &[u8]| {
            let mut file = header(EntryType::Regular, 0o644);
            file.set_size(content.len() as u64);
            tarball.append_data(&mut file, name, content).unwrap();
            let image = folder.path().join(name);
            convert(&[&tarball.get_ref()[..], &[0; 1024]].concat()[..], &image).unwrap();
            image.metadata().unwrap().len()
        };
        let (one, two) = (size_with("a", &text), size_with("b", &text[..text.len() - 7]));
        assert!(two > one * 3 / 2, "{one} and {two} bytes");
    }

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
