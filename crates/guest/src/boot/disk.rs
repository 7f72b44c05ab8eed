//! Mounts the sandbox's own disk, and grows its file system if the disk has grown.

use std::{
    fs::File,
    io::{self, Seek},
    os::unix::fs::FileExt,
};

use nix::mount::MsFlags;

use crate::{failure::log, sys::Context};

/// The disk is sparse: zeroing its inode tables would only fill it, and wake an idle guest.
const OPTIONS: &str = "noinit_itable";

pub fn mount(device: File, source: &str, target: &str) -> io::Result<()> {
    let wanted = wanted_blocks(device).context("read the disk")?;
    let mount = |flags, options| super::mount(source, target, "ext4", MsFlags::MS_NOATIME | flags, options);
    let Some(blocks) = wanted else { return mount(MsFlags::empty(), OPTIONS) };
    // With `noinit_itable` the kernel would zero the new inode tables at once, a thirty-second of the growth.
    mount(MsFlags::empty(), "init_itable")?;
    // The files are worth more than the added space, so the boot goes on.
    if let Err(error) = grow(target, blocks) {
        log(format_args!("can't grow the disk's file system to {blocks} blocks: {error}"));
    }
    mount(MsFlags::MS_REMOUNT, OPTIONS)
}

/// The device's size in the file system's blocks, if that is more than the file system has.
fn wanted_blocks(mut device: File) -> io::Result<Option<u64>> {
    let mut superblock = [0; 1024];
    device.read_exact_at(&mut superblock, 1024)?;
    let word = |offset: usize| u32::from_le_bytes(std::array::from_fn(|index| superblock[offset + index]));
    let blocks = u64::from(word(0x150)) << 32 | u64::from(word(0x4));
    let wanted = device.seek(io::SeekFrom::End(0))?.checked_shr(word(0x18).saturating_add(10));
    Ok(wanted.filter(|&wanted| wanted > blocks))
}

/// What this adds lies in the new part and in blocks that were set aside for it, so a full disk grows too.
fn grow(target: &str, blocks: u64) -> io::Result<()> {
    Ok(rustix::fs::ext4_ioc_resize_fs(File::open(target)?, blocks)?)
}
