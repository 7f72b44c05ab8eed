//! What the baselines share: the image of `base`, the daemon's CRIU, and folders that keep their files off the host.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use sandtree_store::loop_device::LoopDevice;
use tempfile::TempDir;

use super::{
    mounts::Mount,
    program::{Run, command},
};
use crate::{host::DaemonHost, product::Product};

/// The benchmark's folder on the store's file system, where a container's root user can reach it.
const POOL: &str = "/run/pool";
/// Has `criu`, which runc looks for on its path.
pub const PROGRAMS: &str = "/run/programs";

pub struct Stage {
    pub image: Mount,
    _mounts: [Mount; 3],
}

impl Stage {
    /// The thread must be in its [`crate::host::Scratch`].
    pub fn set_up(host: &DaemonHost, product: &Product) -> Result<Self> {
        let (run, shm) = (Mount::tmpfs("/run".as_ref(), "755")?, Mount::tmpfs("/dev/shm".as_ref(), "1777")?);
        let mounts = [Mount::bind(".".as_ref(), POOL.as_ref())?, shm, run];
        fs::set_permissions(POOL, PermissionsExt::from_mode(0o755))?;

        let tools = File::open(host.runtime_dir.join("container-tools.tar")).context("can't open the daemon's CRIU")?;
        tar::Archive::new(tools).unpack("/run/tools")?;
        let criu = Path::new(PROGRAMS).join("criu");
        fs::create_dir(PROGRAMS)?;
        fs::write(&criu, "#!/bin/sh\nexec /run/tools/ld.so --library-path /run/tools /run/tools/criu \"$@\"\n")?;
        fs::set_permissions(&criu, PermissionsExt::from_mode(0o755))?;

        let device = LoopDevice::attach(&File::open(product.base_image(host)?)?, None)?;
        let image = Mount::new("squashfs", &device.path, "/run/image".as_ref(), MsFlags::MS_RDONLY, "")?;
        Ok(Self { image, _mounts: mounts })
    }

    pub fn folder_on_pool(&self) -> Result<TempDir> {
        open_folder(POOL)
    }

    pub fn folder_in_memory(&self) -> Result<TempDir> {
        open_folder("/run")
    }

    /// Copies the image's files into `folder`, and gives their root.
    pub fn copy_image(&self, folder: &TempDir) -> Result<PathBuf> {
        let root = folder.path().join("root");
        command("cp").arg("-a").arg(&self.image.0).arg(&root).run()?;
        sync(&root)?;
        Ok(root)
    }
}

fn open_folder(parent: &str) -> Result<TempDir> {
    let folder = TempDir::with_prefix_in("bench-", parent)?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
    Ok(folder)
}

/// Makes the whole file system durable.
pub fn sync(folder: &Path) -> Result<()> {
    Ok(nix::unistd::syncfs(File::open(folder)?)?)
}
