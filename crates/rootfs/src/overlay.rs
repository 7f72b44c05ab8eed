//! The layers of the overlay.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

/// `parts` are the mounted parts of the image, the topmost first, and `disk` is the mounted disk.
///
/// `redirect_dir` lets an image's folder be renamed. `xino` gives all files one device number, as programs expect.
/// With `index` off, the disk is not tied to one build of the image.
pub fn overlay_options(parts: &[String], disk: &str) -> String {
    let lower = parts.join(":");
    format!("lowerdir={lower},upperdir={disk}/upper,workdir={disk}/work,redirect_dir=on,xino=on,index=off,metacopy=off")
}

/// Makes the overlay's folders on a mounted disk. `image_root` describes the root of the image's topmost part.
pub fn prepare_disk(disk: &Path, image_root: &fs::Metadata) -> io::Result<()> {
    let upper = disk.join("upper");
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(disk.join("work"))?;
    // The overlay's root takes after the upper folder. A used disk keeps what its workload chose.
    if fs::read_dir(&upper)?.next().is_none() {
        std::os::unix::fs::chown(&upper, Some(image_root.uid()), Some(image_root.gid()))?;
        fs::set_permissions(&upper, image_root.permissions())?;
    }
    Ok(())
}

/// The type and the mount options of a part of an image, from its magic number.
pub fn image_type(header: &[u8; 2048]) -> io::Result<(&'static str, &'static str)> {
    if header.starts_with(b"hsqs") {
        Ok(("squashfs", ""))
    } else if header[1024..].starts_with(&[0xe2, 0xe1, 0xf5, 0xe0]) {
        Ok(("erofs", ""))
    } else if header[1080..].starts_with(&[0x53, 0xef]) {
        Ok(("ext4", "noload"))
    } else {
        Err(io::Error::other("the image is not erofs, squashfs or ext4"))
    }
}
