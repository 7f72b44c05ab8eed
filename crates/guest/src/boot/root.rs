//! Builds the overlay of image and disk, and makes it the root.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use nix::mount::{MntFlags, MsFlags};

use super::{disk, image, mount, open_device};
use crate::{overlay::Overlay, sys::Context};

const DISK: &str = "/dev/vdb";

pub fn switch_root() -> io::Result<Overlay> {
    let parts = image::mount_parts()?;
    disk::mount(open_device(DISK)?, DISK, "/disk")?;
    sandtree_rootfs::prepare_disk(Path::new("/disk"), &fs::metadata(&parts[0])?)
        .context("prepare the disk's upper and work folders")?;
    mount("overlay", "/overlay", "overlay", MsFlags::MS_NOATIME, &sandtree_rootfs::overlay_options(&parts, "/disk"))?;
    mount("/overlay", "/merged", "overlay", MsFlags::MS_BIND, "")?;
    let open = |path| File::open(path).context(path).map(Into::into);
    let overlay = Overlay { upper: open("/disk/upper")?, merged_at: (open("/merged")?, ".") };

    for path in ["/dev", "/proc", "/sys"] {
        nix::mount::umount2(path, MntFlags::MNT_DETACH).context(format_args!("unmount {path}"))?;
    }
    remove_contents(Path::new("/"), fs::metadata("/").context("look at the initramfs")?.dev());
    // The initramfs can't be pivoted away. A bare chroot would do for us, but the kernel refuses user namespaces
    // to a process whose root is not the topmost mount on `/`.
    std::env::set_current_dir("/overlay").context("enter the overlay")?;
    nix::mount::mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>).context("move the overlay to /")?;
    std::os::unix::fs::chroot(".").context("change the root")?;
    std::env::set_current_dir("/").context("enter the new root")?;
    Ok(overlay)
}

/// Frees the initramfs, without entering what is mounted on it. A failure only wastes memory.
fn remove_contents(folder: &Path, device: u64) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(metadata) if metadata.dev() != device => {}
            Ok(metadata) if metadata.is_dir() => {
                remove_contents(&entry.path(), device);
                let _ = fs::remove_dir(entry.path());
            }
            _ => drop(fs::remove_file(entry.path())),
        }
    }
}
