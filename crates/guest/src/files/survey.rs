//! The facts from which the daemon works out what differs between two snapshots.
//!
//! The kernel merges image and disk, so nothing here knows of whiteouts, opaque folders or redirects. It is enough to
//! say which names the disk has, and which of the image's files each of the others is.

use std::{
    ffi::{CStr, OsStr},
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use prost::Message;
use prost_types::Timestamp;
use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, SeekFrom},
    io::Errno,
};
use sandtree_proto::guest::v1::{
    Survey,
    survey::{Entry, Kind},
};
use xxhash_rust::xxh3::Xxh3;

use super::{
    context::{BLOCK_BYTES, FileContext, copy},
    error::{PathContext, require_regular},
    info::owner_name,
    processes,
};
use crate::{
    failure::{Result, invalid},
    overlay::Overlay,
};

/// Part of the protocol: agents of different ages must give one file one hash.
const HASH_BLOCK_BYTES: usize = 64 << 10;
const SECRET_BYTES: usize = 192;

pub fn survey(context: &FileContext, overlay: &Overlay, path: &Path, survey: Survey) -> Result<()> {
    let mut output = BufWriter::with_capacity(BLOCK_BYTES, context);
    let paths = survey.paths.iter().map(|path| Path::new(OsStr::from_bytes(path)));
    match survey.kind.ok_or_else(|| invalid("this sandbox's agent is too old to know the survey"))? {
        Kind::Locate(_) => locate(path, &mut output)?,
        Kind::Scan(_) => {
            for (index, path) in (0..).zip(paths) {
                scan(context, overlay, index, path, &mut output).at("list", path)?;
            }
        }
        Kind::Hash(hash) => {
            let secret = <[u8; SECRET_BYTES]>::try_from(&hash.secret[..])
                .map_err(|_| invalid(format!("a hash's secret must have {SECRET_BYTES} bytes")))?;
            for path in paths {
                let hash =
                    open_file(overlay, path).and_then(|file| hash_blocks(&file, secret, || context.check_stopped()));
                // Unbuffered, since the daemon takes a long silence for a hung guest.
                hash.and_then(|hash| output.get_mut().write_all(&hash.to_be_bytes())).at("read", path)?;
            }
        }
        Kind::Gather(_) => {
            for path in paths {
                open_file(overlay, path).and_then(|file| copy(file, &mut output)).at("read", path)?;
            }
        }
        Kind::Processes(_) => processes::list(&mut output).at("list", Path::new("/proc"))?,
    }
    output.flush().at("survey", path)
}

fn locate(path: &Path, output: &mut impl Write) -> Result<()> {
    // First, because anything else would wait for ever on a FUSE mount whose server is frozen.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::openat2(rustix::fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        Err(Errno::XDEV) => {
            return Err(invalid(format!("{path:?} is on another file system; only the root's can be compared")));
        }
        opened => opened.at("open the folder", path)?,
    };
    fs::canonicalize(path).and_then(|real| output.write_all(real.as_os_str().as_bytes())).at("open the folder", path)
}

fn open(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
}

/// The daemon names only what a scan called a file, and the workload is frozen, so this need not look first.
fn open_file(overlay: &Overlay, path: &Path) -> io::Result<File> {
    let file = File::from(open(&overlay.merged()?, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    require_regular(&file.metadata()?)?;
    Ok(file)
}

fn scan(context: &FileContext, overlay: &Overlay, index: u32, path: &Path, output: &mut impl Write) -> io::Result<()> {
    let merged = open(&overlay.merged()?, path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let upper = match open(&overlay.upper, path, OFlags::PATH | OFlags::DIRECTORY) {
        Err(Errno::NOENT) => None,
        upper => Some(upper?),
    };
    for found in Dir::read_from(&merged)? {
        context.check_stopped()?;
        let found = found?;
        if [c".", c".."].contains(&found.file_name()) {
            continue;
        }
        let entry = match describe(&merged, upper.as_ref(), found.file_name()) {
            // An upload that the snapshot caught half way is being cleared up.
            Err(Errno::NOENT) => continue,
            entry => entry?,
        };
        let (owner, group) = (context.users.user_name(entry.uid), context.users.group_name(entry.gid));
        let entry = Entry { folder: index, owner: owner_name(owner), group: owner_name(group), ..entry };
        output.write_all(&entry.encode_length_delimited_to_vec())?;
    }
    Ok(())
}

fn describe(merged: &OwnedFd, upper: Option<&OwnedFd>, name: &CStr) -> rustix::io::Result<Entry> {
    let stat = |folder| rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
    let (written, stat) = match upper.map(stat) {
        None | Some(Err(Errno::NOENT)) => (false, stat(merged)?),
        Some(stat) => (true, stat?),
    };
    let link_target = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Symlink => rustix::fs::readlinkat(merged, name, Vec::new())?.into_bytes(),
        _ => Vec::new(),
    };
    let time = |seconds, nanos| Timestamp { seconds, nanos: i32::try_from(nanos).unwrap_or(0) };
    Ok(Entry {
        name: name.to_bytes().to_vec().into(),
        mode: stat.st_mode,
        uid: stat.st_uid,
        gid: stat.st_gid,
        size: u64::try_from(stat.st_size).unwrap_or(0),
        modify_time: Some(time(stat.st_mtime, stat.st_mtime_nsec)),
        link_target: link_target.into(),
        device: stat.st_rdev,
        written,
        inode: stat.st_ino,
        change_time: written.then(|| time(stat.st_ctime, stat.st_ctime_nsec)),
        ..Entry::default()
    })
}

/// Leaves out blocks of zeros, so that holes cost nothing and it doesn't matter where a file has them.
fn hash_blocks(
    mut file: &File,
    secret: [u8; SECRET_BYTES],
    check_stopped: impl Fn() -> io::Result<()>,
) -> io::Result<u128> {
    const BLOCK: u64 = HASH_BLOCK_BYTES as u64;
    let mut hasher = Xxh3::with_secret(secret);
    let mut block = Vec::with_capacity(HASH_BLOCK_BYTES);
    let mut offset = 0;
    loop {
        check_stopped()?;
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(hasher.digest128()),
            data => data? / BLOCK * BLOCK,
        };
        rustix::fs::seek(file, SeekFrom::Start(offset))?;
        block.clear();
        Read::by_ref(&mut file).take(BLOCK).read_to_end(&mut block)?;
        if block.iter().any(|&byte| byte != 0) {
            hasher.update(&offset.to_be_bytes());
            hasher.update(&block);
        }
        offset += BLOCK;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn hash(size: u64, writes: &[(u64, &[u8])]) -> u128 {
        let file = tempfile::tempfile().unwrap();
        file.set_len(size).unwrap();
        writes.iter().for_each(|(offset, data)| file.write_all_at(data, *offset).unwrap());
        let blocks = std::cell::Cell::new(0);
        let hash = hash_blocks(&file, std::array::from_fn(|index| (index * 37).to_le_bytes()[0]), || {
            assert!(blocks.replace(blocks.get() + 1) < 1000, "holes are being read");
            Ok(())
        });
        hash.unwrap()
    }

    #[test]
    fn a_hash_follows_the_contents_and_not_the_holes() {
        const SIZE: u64 = 1 << 40;
        let plain = hash(SIZE, &[(300_000, b"x")]);
        assert_eq!(plain, hash(SIZE, &[(5, &[0; 900_000]), (300_000, b"x"), (SIZE - 1, &[0])]));
        assert_ne!(plain, hash(SIZE, &[(300_000, b"y")]));
        assert_ne!(plain, hash(SIZE, &[(300_000 + (64 << 10), b"x")]));
        assert_ne!(plain, hash(SIZE, &[(300_000, b"x"), (SIZE - 1, b"x")]));
    }
}
