//! Mounts the image. Its drive is one file system, or a table of several that are to be stacked.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use nix::mount::MsFlags;

use super::{mount, open_device};
use crate::sys::{Context, check};

const DRIVE: &str = "/dev/vda";
/// After it come the number of parts and each one's offset and length, as 64-bit little-endian numbers.
const TABLE_MAGIC: &[u8] = b"SNDTPART";
const BLKPG: libc::Ioctl = 0x1269;
const BLKPG_ADD_PARTITION: libc::c_int = 1;

/// Gives the folders of its parts, the topmost first.
pub fn mount_parts() -> io::Result<Vec<String>> {
    let (drive, mut table) = (open_device(DRIVE)?, [0; 4096]);
    drive.read_exact_at(&mut table[..2048], 0).context("read the image")?;
    if !table.starts_with(TABLE_MAGIC) {
        return Ok(vec![mount_part(DRIVE, 0)?]);
    }
    drive.read_exact_at(&mut table, 0).context("read the image's table")?;
    let words: Vec<_> = table.as_chunks().0.iter().map(|word| i64::from_le_bytes(*word)).collect();
    let extents = words[2..].as_chunks().0.iter().take(usize::try_from(words[1]).unwrap_or(0));
    let mut folders = Vec::new();
    for (number, &[start, length]) in (1..).zip(extents) {
        add_partition(&drive, number, start, length).context(format_args!("find part {number} of the image"))?;
        folders.insert(0, mount_part(&format!("{DRIVE}{number}"), number)?);
    }
    if folders.is_empty() { Err(io::Error::other("the image has no parts")) } else { Ok(folders) }
}

fn add_partition(drive: &File, number: libc::c_int, start: i64, length: i64) -> io::Result<()> {
    #[repr(C)]
    struct Partition {
        start: i64,
        length: i64,
        number: libc::c_int,
        names: [u8; 128],
    }
    #[repr(C)]
    struct Change {
        operation: libc::c_int,
        flags: libc::c_int,
        ignored_length: libc::c_int,
        partition: *const Partition,
    }
    let partition = Partition { start, length, number, names: [0; 128] };
    let change =
        Change { operation: BLKPG_ADD_PARTITION, flags: 0, ignored_length: 0, partition: &raw const partition };
    // SAFETY: these are laid out as `blkpg_ioctl_arg` and `blkpg_partition`, and the kernel only reads them.
    check(unsafe { libc::ioctl(drive.as_raw_fd(), BLKPG, &raw const change) }).map(drop)
}

fn mount_part(device: &str, number: libc::c_int) -> io::Result<String> {
    let mut header = [0; 2048];
    open_device(device)?.read_exact_at(&mut header, 0).context("read the image")?;
    let (fs_type, options) = sandtree_rootfs::image_type(&header)?;
    // Short, since all of them must fit in one page of the overlay's options.
    let folder = format!("/part/{number}");
    mount(device, &folder, fs_type, MsFlags::MS_RDONLY, options).map(|()| folder)
}
