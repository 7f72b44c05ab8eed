//! Writes local files as tar, for uploads, `sync` and the coding agent. Entries belong to root and have no setuid,
//! setgid or sticky bit.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

#[derive(Debug, thiserror::Error)]
#[error("can't read {}", .path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub source: io::Error,
}

pub enum Content<'a> {
    Folder,
    File(File),
    Link { target: &'a Path },
}

/// Adds one entry. `modified` is in seconds since 1970.
pub fn append(
    archive: &mut Builder<impl Write>,
    name: &Path,
    mode: u32,
    modified: u64,
    content: Content,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(mode & 0o777);
    header.set_mtime(modified);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    match content {
        Content::Folder => {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, name, io::empty())
        }
        Content::File(file) => {
            let size = file.metadata()?.len();
            header.set_entry_type(EntryType::Regular);
            header.set_size(size);
            archive.append_data(&mut header, name, ExactReader(file.take(size)))
        }
        Content::Link { target } => {
            header.set_entry_type(EntryType::Symlink);
            // `append_link` normalises a short target, and a link must keep its exact text.
            match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
                Ok(()) => archive.append_data(&mut header, name, io::empty()),
                Err(_) => archive.append_link(&mut header, name, target),
            }
        }
    }
}

/// Adds what is below `root`, depth first and by name. No link below it is followed, and pipes, sockets and devices are
/// left out. `include` gets each entry's path from `root`, and a folder that it turns down is not entered.
pub fn append_folder<E: From<ReadError>>(
    archive: &mut Builder<impl Write>,
    root: &Path,
    mut include: impl FnMut(&Path, &Metadata) -> Result<bool, E>,
) -> Result<(), E> {
    // With a slash at its end, a root that is no folder is an error.
    let mut entries = WalkDir::new(root.join("")).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let (metadata, entry) = entry.and_then(|entry| Ok((entry.metadata()?, entry))).map_err(|error| ReadError {
            path: error.path().unwrap_or(root).into(),
            source: error.into_io_error().unwrap_or_else(|| io::ErrorKind::Other.into()),
        })?;
        let name = entry.path().strip_prefix(root).unwrap_or(entry.path());
        if include(name, &metadata)? {
            append_entry(archive, &entry, name, &metadata)
                .map_err(|source| ReadError { path: entry.path().into(), source })?;
        } else if entry.file_type().is_dir() {
            entries.skip_current_dir();
        }
    }
    Ok(())
}

/// The size of all the files below `root`. What can't be read is left out.
pub fn folder_bytes(root: &Path) -> u64 {
    let files = WalkDir::new(root).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| file.metadata().ok()).fold(0, |bytes, file| bytes.saturating_add(file.len()))
}

fn append_entry(
    archive: &mut Builder<impl Write>,
    entry: &DirEntry,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let content = match metadata.file_type() {
        kind if kind.is_dir() => Content::Folder,
        kind if kind.is_file() => Content::File(File::open(entry.path())?),
        kind if kind.is_symlink() => Content::Link { target: &fs::read_link(entry.path())? },
        _ => return Ok(()),
    };
    append(archive, name, metadata.mode(), metadata.mtime().try_into().unwrap_or(0), content)
}

/// Gives as many bytes as the header promised, or fails.
struct ExactReader(io::Take<File>);

impl Read for ExactReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => Err(io::Error::other("it shrank while it was being read")),
            count => Ok(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Each entry's name, with a link's target or else the mode.
    fn pack(root: &Path) -> Result<Vec<String>, ReadError> {
        let mut archive = Builder::new(Vec::new());
        append_folder(&mut archive, root, |name, _| Ok(!name.ends_with("skipped")))?;
        let mut archive = tar::Archive::new(io::Cursor::new(archive.into_inner().unwrap()));
        let describe = |entry: tar::Entry<_>| match (entry.path().unwrap().display(), entry.link_name().unwrap()) {
            (name, Some(target)) => format!("{name} -> {}", target.display()),
            (name, None) => format!("{name} {:o}", entry.header().mode().unwrap()),
        };
        Ok(archive.entries().unwrap().map(Result::unwrap).map(describe).collect())
    }

    #[test]
    fn a_folder_is_packed_without_following_links_or_entering_what_is_turned_down() {
        let top = tempfile::tempdir().unwrap();
        let script = "umask 22; mkdir -p root/a/skipped root/b; ln -s root link; cd root; mkfifo pipe
            touch a/skipped/file a/z b/skipped b/tool; chmod 4755 b/tool; ln -s ./a//. c";
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&top).status().unwrap().success());
        for root in ["root", "root/.", "link"] {
            let entries = pack(&top.path().join(root)).unwrap();
            assert_eq!(entries, ["a 755", "a/z 644", "b 755", "b/tool 755", "c -> ./a//."], "{root}");
        }
        for (root, kind) in [("root/a/z", io::ErrorKind::NotADirectory), ("missing", io::ErrorKind::NotFound)] {
            assert_eq!(pack(&top.path().join(root)).unwrap_err().source.kind(), kind);
        }
    }
}
