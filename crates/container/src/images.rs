//! The parts of images, each on one loop device, so that all containers share its page cache.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use sandtree_common::{Error, Reason, Result};
use sandtree_store::{Digest, Store, loop_device::LoopDevice};

/// A part that no container uses stays this long, with its cache, unless the store removes it.
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Part {
    device: LoopDevice,
    kind: (&'static str, &'static str),
    /// Keeps the file system, which every later mount of the device then shares.
    _first_mount: Option<OwnedFd>,
}

impl Part {
    fn open(file: &File) -> io::Result<Self> {
        let mut header = [0; 2048];
        file.read_exact_at(&mut header, 0)?;
        let (kind, device) = (sandtree_rootfs::image_type(&header)?, LoopDevice::attach(file, None)?);
        let part = Self { device, kind, _first_mount: None };
        Ok(Self { _first_mount: Some(part.mount()?), ..part })
    }

    /// A new read-only mount, which is attached nowhere.
    pub fn mount(&self) -> io::Result<OwnedFd> {
        let context = mount::fsopen(self.kind.0, FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", &self.device.path)?;
        for flag in ["ro", self.kind.1].into_iter().filter(|flag| !flag.is_empty()) {
            mount::fsconfig_set_flag(&context, flag)?;
        }
        mount::fsconfig_create(&context)?;
        Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
    }
}

#[derive(Debug)]
pub struct Images {
    store: Store,
    /// With when each was last seen in use.
    parts: Mutex<HashMap<Digest, (Arc<Part>, Instant)>>,
}

impl Images {
    pub fn new(store: Store) -> Self {
        Self { store, parts: Mutex::default() }
    }

    pub fn open(&self, image: &[Digest]) -> Result<Vec<Arc<Part>>> {
        let open = |digest: &Digest| {
            // Only the first use of a part since it changed reads it.
            self.store.verify_blob(digest).inspect_err(|_| drop(self.parts.lock().remove(digest)))?;
            let mut parts = self.parts.lock();
            if let Some((part, _)) = parts.get(digest) {
                return Ok(part.clone());
            }
            let part = File::open(self.store.blob_path(digest)).and_then(|file| Part::open(&file));
            let part = Arc::new(part.map_err(|error| Error::new(Reason::SandboxFailed, format!("could not mount the image: {error}")))?);
            parts.insert(*digest, (part.clone(), Instant::now()));
            Ok(part)
        };
        image.iter().map(open).collect()
    }

    pub fn close_unused(&self) {
        let is_unwanted = |digest: &Digest, (part, used): &mut (Arc<Part>, Instant)| {
            if Arc::strong_count(part) > 1 {
                *used = Instant::now();
                return false;
            }
            used.elapsed() > KEPT_FOR || !self.store.blob_path(digest).exists()
        };
        let unwanted: Vec<_> = self.parts.lock().extract_if(is_unwanted).collect();
        // Unmounting is too slow to do under the lock.
        drop(unwanted);
    }
}
