//! Turns an OCI layer into a squashfs file that overlayfs can stack. Nothing is unpacked: the tar stream is read once
//! for its names, and once more to rewrite it for sqfstar.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType};

use crate::{
    pax::{PaxReader, Records},
    squash::{self, EntryMetadata},
};

/// Changes whenever the same layer or tarball would become another file.
pub const VERSION: u32 = 2;
const MAX_ENTRIES: usize = if cfg!(test) { 20 } else { 2_000_000 };
/// Of all names and attributes together, which are held in memory.
const MAX_NAMES_BYTES: usize = 256 << 20;
const MAX_BYTES: u64 = if cfg!(test) { 1 << 20 } else { 64 << 30 };
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const FILE: &str = "layer.squashfs";

/// Fails once the work is no longer wanted.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Debug)]
pub struct Layer {
    /// None if it changes no file.
    pub file: Option<PathBuf>,
    /// Its root is opaque, which overlayfs can't express.
    pub hides_lower: bool,
}

pub fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || start.starts_with(ZSTD)
}

/// Copies a file that is plain, gzip or zstd, and gives the plain length.
pub fn decompress(file: File, out: &mut dyn Write, check_cancelled: CancelCheck) -> Result<u64> {
    let mut file = BufReader::with_capacity(1 << 20, file);
    let start = file.fill_buf()?;
    let mut plain: Box<dyn Read> = match is_compressed(start).then(|| start.starts_with(GZIP)) {
        Some(true) => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some(false) => Box::new(zstd::Decoder::with_buffer(file)?),
        None => Box::new(file),
    };
    let (mut buffer, mut total) = (vec![0; 256 << 10], 0);
    while let count @ 1.. = plain.read(&mut buffer).context("it can't be decompressed")? {
        total += count as u64;
        ensure!(total <= MAX_BYTES, "it holds more than {} GiB", MAX_BYTES >> 30);
        out.write_all(&buffer[..count])?;
        check_cancelled()?;
    }
    Ok(total)
}

struct HashingWriter(File, Sha256);

impl Write for HashingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `diff_id` is the digest that the plain tar must have. It writes only in `folder`.
pub fn convert(layer: File, diff_id: &str, folder: &Path, check_cancelled: CancelCheck) -> Result<Layer> {
    let (tar, file) = (folder.join("layer.tar"), folder.join(FILE));
    let mut plain = HashingWriter(File::create(&tar)?, Sha256::new());
    let length = decompress(layer, &mut plain, check_cancelled)?;
    ensure!(format!("sha256:{}", hex::encode(plain.1.finalize())) == diff_id, "it doesn't match its digest");
    // Some tools leave out the padding and the blocks that end an archive.
    let padding = length.next_multiple_of(512) - length + 1024;
    let open = || File::open(&tar).map(|tar| BufReader::with_capacity(1 << 20, tar).chain(io::repeat(0).take(padding)));

    let index = LayerIndex::read(open()?, length, check_cancelled)?;
    let is_empty = index.last.is_empty() && index.whiteouts.is_empty() && index.opaque.iter().all(|it| it == "");
    if !is_empty {
        squash::pack(&file, false, |out| index.write(open()?, out, check_cancelled))?;
    }
    std::fs::remove_file(tar)?;
    Ok(Layer { file: (!is_empty).then_some(file), hides_lower: index.opaque.contains(Path::new("")) })
}

/// A layer with one empty folder, since every image needs a part.
pub fn blank(folder: &Path) -> Result<PathBuf> {
    let write = |out: &mut dyn Write| {
        EntryMetadata::plain(EntryType::Directory).write("etc".as_ref(), io::empty(), &mut Builder::new(out))
    };
    squash::pack(&folder.join(FILE), false, write).map(|()| folder.join(FILE))
}

/// Gives `visit` each entry with its number and its path, but for the root and for aufs's own files.
fn for_each_entry<R: Read>(
    tar: R,
    check_cancelled: CancelCheck,
    mut visit: impl FnMut(usize, PathBuf, &mut tar::Entry<&PaxReader<R>>, &Records) -> Result<()>,
) -> Result<()> {
    let reader = PaxReader::new(tar);
    let mut archive = tar::Archive::new(&reader);
    let (mut entries, mut bytes) = (archive.entries()?, 0u64);
    for number in 0.. {
        let Some((mut entry, records)) = reader.next(&mut entries).context("it is no whole tar archive")? else {
            break;
        };
        ensure!(number < MAX_ENTRIES, "it holds more than {MAX_ENTRIES} files");
        // A sparse file is larger than it looks.
        bytes = bytes.saturating_add(entry.size());
        ensure!(bytes <= MAX_BYTES, "it holds more than {} GiB", MAX_BYTES >> 30);
        let path = squash::path_of(&entry, &records)?;
        let is_aufs = path.iter().any(|name| name.as_bytes().starts_with(b".wh..wh.") && name.as_bytes() != OPAQUE);
        if !(is_aufs || path.as_os_str().is_empty() || entry.header().entry_type().is_pax_global_extensions()) {
            visit(number, path.clone(), &mut entry, &records).with_context(|| format!("can't pack {path:?}"))?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        check_cancelled()?;
    }
    Ok(())
}

fn parents(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).filter(|parent| *parent != "")
}

#[derive(Default)]
struct LayerIndex {
    /// The number of the last entry with each path, which is the one that counts. A folder is held whole, since it has
    /// to be written before what is in it, and marked with what only that shows.
    last: BTreeMap<PathBuf, (usize, Option<Box<EntryMetadata>>)>,
    whiteouts: BTreeSet<PathBuf>,
    opaque: BTreeSet<PathBuf>,
}

impl LayerIndex {
    fn read(tar: impl Read, length: u64, check_cancelled: CancelCheck) -> Result<Self> {
        let (mut index, mut bytes) = (Self::default(), 0);
        for_each_entry(tar, check_cancelled, |number, path, entry, records| {
            let stored = entry.header().entry_size()?;
            ensure!(entry.raw_file_position().saturating_add(stored) <= length, "the layer ends in the middle of it");
            // With the folders that it may imply.
            bytes += path.ancestors().map(|name| name.as_os_str().len()).sum::<usize>() / 4 + path.as_os_str().len();
            let name = path.file_name().unwrap_or_default().as_bytes();
            if name == OPAQUE {
                index.opaque.insert(path.parent().unwrap_or(&path).into());
            } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
                ensure!(![&b""[..], b".", b".."].contains(&hidden), "it is a whiteout of no file");
                index.whiteouts.insert(path.with_file_name(OsStr::from_bytes(hidden)));
            } else if entry.header().entry_type().is_dir() {
                bytes += records.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
                index.last.insert(path, (number, Some(EntryMetadata::of(entry, records)?.into())));
            } else {
                index.last.insert(path, (number, None));
            }
            ensure!(bytes <= MAX_NAMES_BYTES, "the layer has over {} MiB of names", MAX_NAMES_BYTES >> 20);
            Ok(())
        })?;
        Ok(index)
    }

    /// The number of an entry that makes one of this path's parents something else than a folder.
    fn blocked_by(&self, path: &Path) -> Option<usize> {
        parents(path).filter_map(|parent| self.last.get(parent)).find(|(_, folder)| folder.is_none()).map(|it| it.0)
    }

    /// A folder that is whited out and made again hides what was in it, as an opaque one does.
    fn is_opaque(&self, folder: &Path) -> bool {
        self.opaque.contains(folder) || self.whiteouts.contains(folder)
    }

    fn write(&self, tar: impl Read, out: &mut dyn Write, check_cancelled: CancelCheck) -> Result<()> {
        let mut out = Builder::new(out);
        let listed = self.last.iter().filter(|(_, (_, folder))| folder.is_some()).map(|(path, _)| path);
        let all = self.last.keys().chain(&self.whiteouts).chain(&self.opaque);
        let mut folders: BTreeSet<&Path> = listed.chain(&self.opaque).map(PathBuf::as_path).collect();
        for parent in all.flat_map(|path| parents(path)) {
            folders.insert(parent);
            ensure!(folders.len() <= MAX_ENTRIES, "it holds more than {MAX_ENTRIES} folders");
        }
        for &path in folders.iter().filter(|path| **path != "" && self.blocked_by(path).is_none()) {
            let mut folder = match self.last.get(path) {
                Some((_, Some(folder))) => (**folder).clone(),
                Some((_, None)) => continue,
                None => EntryMetadata::plain(EntryType::Directory),
            };
            if self.is_opaque(path) {
                folder.records.push(("SCHILY.xattr.trusted.overlay.opaque".into(), b"y".into()));
            }
            folder.write(path, io::empty(), &mut out)?;
        }

        for_each_entry(tar, check_cancelled, |number, path, entry, records| {
            let blocker = self.blocked_by(&path);
            ensure!(blocker.is_none_or(|later| later > number), "it lies under a link or a file of the same layer");
            if blocker.is_some() || !matches!(self.last.get(&path), Some((last, None)) if *last == number) {
                return Ok(());
            }
            let is_earlier = |target: &Path| {
                matches!(self.last.get(target), Some((last, None)) if *last < number)
                    && self.blocked_by(target).is_none()
            };
            EntryMetadata::of(entry, records)?.linked_to(is_earlier)?.write(&path, entry, &mut out)
        })?;

        // Where nothing lies below, overlayfs would list a whiteout as a file.
        let is_needed = |path: &&PathBuf| {
            !self.last.contains_key(*path)
                && !folders.contains(path.as_path())
                && self.blocked_by(path).is_none()
                && !path.ancestors().skip(1).any(|parent| self.is_opaque(parent))
        };
        for path in self.whiteouts.iter().filter(is_needed) {
            EntryMetadata::plain(EntryType::Char).write(path, io::empty(), &mut out)?;
        }
        Ok(out.finish()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a folder (`a/`), a link (`a -> b`), a hard link (`a = b`), or a file and its text.
    fn tar(lines: &[&str]) -> Vec<u8> {
        let mut tar = Builder::new(Vec::new());
        for line in lines {
            let (kind, path, target, text) = match line.split(' ').collect::<Vec<_>>()[..] {
                [path, "->", target] => (EntryType::Symlink, path, target, ""),
                [path, "=", target] => (EntryType::Link, path, target, ""),
                [path, text] => (EntryType::Regular, path, "", text),
                _ => (if line.ends_with('/') { EntryType::Directory } else { EntryType::Regular }, *line, "", ""),
            };
            let mut header = squash::header(kind, 0o750);
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_size(text.len() as u64);
            header.set_mtime(0);
            header.set_cksum();
            tar.append_pax_extensions([("SCHILY.xattr.trusted.overlay.redirect", &b"/etc"[..])]).unwrap();
            tar.append(&header, text.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    /// What sqfstar is given: each entry's path, kind, mode, records and text.
    fn rewritten(lines: &[&str]) -> Result<Vec<String>> {
        let (tar, mut out) = (tar(lines), Vec::new());
        LayerIndex::read(&tar[..], tar.len() as u64, &|| Ok(()))?.write(&tar[..], &mut out, &|| Ok(()))?;
        let mut found = Vec::new();
        for_each_entry(&out[..], &|| Ok(()), |_, path, entry, records| {
            let (kind, mode) = (entry.header().entry_type(), entry.header().mode()?);
            let names: String = records.keys().filter_map(|key| key.rsplit('.').next()).collect();
            found.push(
                format!("{} {kind:?} {mode:o} {names}{}", path.display(), io::read_to_string(entry)?).trim_end().into(),
            );
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn whiteouts_and_opaque_folders_become_overlayfss_and_an_images_own_marks_are_dropped() {
        let lines = [
            "./",
            "a/x old",
            "a/",
            "a/.wh..wh..opq",
            "a/.wh.y",
            "a/x new",
            "b/.wh.gone",
            ".wh.c",
            "c/",
            ".wh..wh.plnk/1",
        ];
        let expected = [
            "a Directory 750 opaque",
            "b Directory 755",
            "c Directory 750 opaque",
            "a/x Regular 750 new",
            "b/gone Char 755",
        ];
        assert_eq!(rewritten(&lines).unwrap(), expected);
        assert_eq!(rewritten(&["a/", "a/x", "a -> b", ".wh.a"]).unwrap(), ["a Symlink 750"]);
    }

    #[test]
    fn a_layer_that_would_escape_or_is_too_large_is_refused() {
        let many: Vec<_> = (0..=MAX_ENTRIES).map(|number| number.to_string()).collect();
        let many: Vec<_> = many.iter().map(String::as_str).collect();
        assert!(rewritten(&many[1..]).is_ok());
        for (lines, words) in [
            (&["../x"][..], "`..`"),
            (&["a -> /etc", "a/passwd x"], "under a link"),
            (&["a = ../b"], "`..`"),
            (&["a = etc/shadow"], "not before it"),
            (&["a/.wh..."], "whiteout of no file"),
            (&many, "more than 20 files"),
        ] {
            let error = format!("{:#}", rewritten(lines).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }

    fn convert_bytes(compressed: &[u8], plain: &[u8]) -> Result<(Option<Vec<u8>>, bool)> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("in"), compressed)?;
        let diff_id = format!("sha256:{}", hex::encode(Sha256::digest(plain)));
        let layer = convert(File::open(folder.path().join("in"))?, &diff_id, folder.path(), &|| Ok(()))?;
        Ok((layer.file.map(std::fs::read).transpose()?, layer.hides_lower))
    }

    #[test]
    fn a_layer_becomes_the_same_file_however_it_was_compressed_and_must_match_its_digest() {
        let plain = tar(&["a/x text", "b = a/x", "c -> a"]);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(&plain).unwrap();
        let (gzip, zstd) = (gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap());
        let expected = convert_bytes(&plain, &plain).unwrap();
        assert!(expected.0.as_ref().unwrap().starts_with(b"hsqs") && !expected.1);
        assert!([&gzip, &zstd].iter().all(|compressed| convert_bytes(compressed, &plain).unwrap() == expected));
        for (lines, hides_lower) in [(&[][..], false), (&["./", ".wh..wh..opq"], true)] {
            assert_eq!(convert_bytes(&tar(lines), &tar(lines)).unwrap(), (None, hides_lower));
        }

        let bomb = vec![0; (1 << 20) + 1];
        for (compressed, plain, words) in [
            (&gzip[..], &b"other"[..], "doesn't match its digest"),
            (&gzip[..gzip.len() - 9], &plain, "can't be decompressed"),
            (&plain[..1538], &plain[..1538], "ends in the middle"),
            (&zstd::encode_all(&bomb[..], 1).unwrap(), &bomb, "holds more than"),
        ] {
            let error = format!("{:#}", convert_bytes(compressed, plain).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }
}
