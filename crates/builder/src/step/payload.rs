//! The files that one COPY or ADD brings, gathered on the builder's disk.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use sandtree_client::proto::{ATTRIBUTE_RECORD, is_copied_attribute};
use sandtree_image::pax::{PaxReader, Records};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::{limits, source::normalize};

/// As under Docker, the machine's own files cover these.
const MOUNTED: [&str; 3] = ["etc/hosts", "etc/hostname", "etc/resolv.conf"];

#[derive(Debug, Clone, Default)]
pub struct Item {
    /// Relative to the destination.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u64, u64),
    pub modified: u64,
    /// A file's capabilities and other extended attributes, with their values in hex.
    pub attributes: Vec<(String, String)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Kind {
    #[default]
    Folder,
    /// With its size.
    File(u64),
    Link(PathBuf),
    HardLink(PathBuf),
}

/// Write each file's content to it, in the order of the items.
pub struct Payload<'a> {
    pub items: Vec<Item>,
    /// Unless every source is a single file, the destination is a folder.
    pub needs_folder: bool,
    contents: File,
    bytes: u64,
    names_bytes: usize,
    hash: Sha256,
    check_cancelled: CancelCheck<'a>,
}

/// Fails once nothing more may be written.
type CancelCheck<'a> = Box<dyn Fn() -> Result<()> + 'a>;

impl Write for Payload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        if self.bytes > limits::LAYER_BYTES {
            return Err(io::Error::other(format!("it brings more than {} GiB", limits::LAYER_BYTES >> 30)));
        }
        (self.check_cancelled)().map_err(io::Error::other)?;
        self.hash.update(bytes);
        self.contents.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn attributes(records: &Records) -> Vec<(String, String)> {
    let named = records.iter().filter_map(|(key, value)| Some((key.strip_prefix("SCHILY.xattr.")?, value)));
    named.filter(|(name, _)| is_copied_attribute(name)).map(|(name, value)| (name.into(), hex::encode(value))).collect()
}

impl<'a> Payload<'a> {
    pub fn new(contents: File, check_cancelled: CancelCheck<'a>) -> Self {
        Self {
            items: Vec::new(),
            needs_folder: false,
            contents,
            bytes: 0,
            names_bytes: 0,
            hash: Sha256::new(),
            check_cancelled,
        }
    }

    pub fn push(&mut self, item: Item) -> Result<()> {
        ensure!(self.items.len() < limits::ENTRIES, "it brings more than {} files", limits::ENTRIES);
        ensure!(item.path.as_os_str().len() < 4096, "it brings a path of over 4095 bytes");
        // As under Docker, a file that has only been touched is the same.
        let described = format!("{:?}", Item { modified: 0, ..item.clone() });
        self.names_bytes += described.len();
        ensure!(self.names_bytes <= limits::NAMES_BYTES, "it brings over {} MiB of names", limits::NAMES_BYTES >> 20);
        self.hash.update(described);
        self.items.push(item);
        Ok(())
    }

    /// Adds what a plain tar archive holds, but for pipes and devices.
    pub fn push_archive(&mut self, tar: impl Read) -> Result<()> {
        self.push_selected(tar, |path, _| Some(path.into()))
    }

    /// Adds the entries to which `select` gives a path. It is told which are folders.
    pub fn push_selected(&mut self, tar: impl Read, select: impl Fn(&Path, bool) -> Option<PathBuf>) -> Result<()> {
        // Some tools leave out the blocks that end an archive.
        let reader = PaxReader::new(tar.chain(&[0; 512][..]));
        let mut archive = tar::Archive::new(&reader);
        let mut entries = archive.entries()?;
        while let Some((mut entry, records)) = reader.next(&mut entries)? {
            let (header, target) = (entry.header(), entry.link_name()?.unwrap_or_default().into_owned());
            ensure!(target.as_os_str().len() < 4096, "it brings a link of over 4095 bytes");
            let kind = match header.entry_type() {
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Some(Kind::File(entry.size())),
                EntryType::Directory => Some(Kind::Folder),
                EntryType::Symlink => Some(Kind::Link(target)),
                EntryType::Link => Some(Kind::HardLink(select(&normalize(target), false).unwrap_or_default())),
                _ => None,
            };
            let path = select(&normalize(entry.path()?), kind == Some(Kind::Folder)).unwrap_or_default();
            if let Some(kind) = kind.filter(|_| path != Path::new("")) {
                ensure!(kind != Kind::HardLink(PathBuf::new()), "{path:?} is a hard link to a file that is not copied");
                let (mode, owner, modified) = (header.mode()?, (header.uid()?, header.gid()?), header.mtime()?);
                self.push(Item { path, kind: kind.clone(), mode, owner, modified, attributes: attributes(&records) })?;
                if let Kind::File(size) = kind {
                    ensure!(io::copy(&mut entry, self)? == size, "the archive is cut short");
                }
            }
            io::copy(&mut entry, &mut io::sink())?;
        }
        Ok(())
    }

    /// Changes with any name, mode, owner, attribute or content.
    pub fn digest(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }

    /// Writes a tar archive of `first`, and then of each item as `place` leaves it.
    pub fn pack(mut self, first: Vec<Item>, place: impl Fn(Item) -> Item, out: impl Write) -> Result<()> {
        self.contents.rewind()?;
        let (mut archive, mut contents) = (tar::Builder::new(out), io::BufReader::new(&self.contents));
        for item in first.into_iter().chain(self.items.into_iter().map(place)) {
            let Item { path, kind, mode, owner, modified, attributes } = item;
            if let (Kind::File(size), true) = (&kind, MOUNTED.iter().any(|mounted| path == Path::new(mounted))) {
                contents.seek_relative((*size).try_into()?)?;
                continue;
            }
            (self.check_cancelled)()?;
            let records: Vec<_> =
                attributes.into_iter().map(|(name, value)| (format!("{ATTRIBUTE_RECORD}{name}"), value)).collect();
            archive.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_bytes())))?;
            let mut header = Header::new_gnu();
            header.set_mode(mode & 0o7777);
            header.set_uid(owner.0);
            header.set_gid(owner.1);
            header.set_mtime(modified);
            let (entry_type, size, target) = match kind {
                Kind::Folder => (EntryType::Directory, 0, None),
                Kind::File(size) => (EntryType::Regular, size, None),
                Kind::Link(target) => (EntryType::Symlink, 0, Some(target)),
                Kind::HardLink(target) => (EntryType::Link, 0, Some(target)),
            };
            header.set_entry_type(entry_type);
            header.set_size(size);
            // Setting a short target as a path would normalize it.
            match target.filter(|target| header.set_link_name_literal(target.as_os_str().as_bytes()).is_err()) {
                Some(long) => archive.append_link(&mut header, path, long)?,
                None => archive.append_data(&mut header, path, (&mut contents).take(size))?,
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}

/// Whether the file is a plain tar archive.
pub fn is_archive(file: &File) -> bool {
    let mut magic = [0; 5];
    file.read_exact_at(&mut magic, 257).is_ok() && magic == *b"ustar"
}
