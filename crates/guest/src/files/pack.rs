//! A folder's contents as a tar archive.

use sandtree_rootfs::attributes;
use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;
use sandtree_proto::v1::is_copied_attribute;
use tar::{Builder, EntryType, Header};

use super::{
    context::{BLOCK_BYTES, FileContext},
    error::PathContext,
    read,
    walk::walk,
};
use crate::failure::Result;

/// Past this many files with several names, further ones are packed as copies.
#[cfg(not(test))]
const MAX_LINKED_FILES: usize = 20_000;
#[cfg(test)]
const MAX_LINKED_FILES: usize = 20;

pub fn pack(context: &FileContext, root: &Path) -> Result<()> {
    let mut archive = begin(context);
    let mut first_names = HashMap::<_, PathBuf>::new();
    let walked = walk(context, root, "pack", |name, metadata| {
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_dir() {
            archive.append_data(&mut header(EntryType::Directory, metadata), name, io::empty())
        } else if metadata.is_symlink() {
            append_link(&mut archive, header(EntryType::Symlink, metadata), name, &fs::read_link(root.join(name))?)
        } else if !metadata.is_file() {
            Ok(())
        } else if let Some(first) = first_names.get(&identity).filter(|_| metadata.nlink() > 1) {
            append_link(&mut archive, header(EntryType::Link, metadata), name, first)
        } else {
            let file = read::open(&root.join(name), OFlags::RDONLY | OFlags::NOFOLLOW)?;
            if metadata.nlink() > 1 && first_names.len() < MAX_LINKED_FILES {
                first_names.insert(identity, name.to_owned());
            }
            append_file(&mut archive, name, file)
        }
    });
    finish(archive, walked, root)
}

/// Links are followed.
pub fn pack_file(context: &FileContext, path: &Path) -> Result<()> {
    let (mut archive, name) = (begin(context), Path::new(path.file_name().unwrap_or_default()));
    let appended = read::open(path, OFlags::RDONLY).and_then(|file| append_file(&mut archive, name, file));
    finish(archive, appended.at("pack", path), path)
}

type Archive<'a> = Builder<ClosableWriter<BufWriter<&'a FileContext>>>;

fn begin(context: &FileContext) -> Archive<'_> {
    Builder::new(ClosableWriter(Some(BufWriter::with_capacity(BLOCK_BYTES, context))))
}

fn finish(mut archive: Archive, filled: Result<()>, path: &Path) -> Result<()> {
    if filled.is_err() {
        archive.get_mut().0 = None;
    }
    filled?;
    archive.into_inner().and_then(|mut output| output.flush()).at("pack", path)
}

fn append_file(archive: &mut Archive, name: &Path, file: File) -> io::Result<()> {
    let metadata = file.metadata()?;
    let mut header = header(EntryType::Regular, &metadata);
    header.set_size(metadata.len());
    let records = attributes::of_file(&file)?.into_iter().filter_map(|(name, value)| {
        let name = String::from_utf8(name).ok().filter(|name| is_copied_attribute(name))?;
        Some((format!("SCHILY.xattr.{name}"), value))
    });
    let records: Vec<_> = records.collect();
    archive.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
    archive.append_data(&mut header, name, ExactReader(file.take(metadata.len())))
}

/// A dropped `Builder` writes the trailer, which would make a failed archive look whole. Emptied, this takes no more.
struct ClosableWriter<W>(Option<W>);

impl<W: Write> Write for ClosableWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush)
    }
}

fn header(kind: EntryType, metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(u64::try_from(metadata.mtime()).unwrap_or(0));
    header
}

fn append_link(archive: &mut Builder<impl Write>, mut header: Header, name: &Path, target: &Path) -> io::Result<()> {
    // `append_link` would tidy a short target, such as `a//b`.
    match header.set_link_name_literal(target.as_os_str().as_bytes()) {
        Ok(()) => archive.append_data(&mut header, name, io::empty()),
        Err(_) => archive.append_link(&mut header, name, target),
    }
}

/// As many bytes as the header promised. Any other number would garble the rest of the archive.
struct ExactReader<R>(io::Take<R>);

impl<R: Read> Read for ExactReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => Err(io::Error::other("it shrank while it was being read")),
            count => Ok(count),
        }
    }
}
