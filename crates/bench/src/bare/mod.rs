//! The baselines: Firecracker with no jail, seccomp filter, network card, catalog or durability.
//!
//! Each VM has a folder on the tmpfs, which is its working folder, so that a snapshot's relative paths fit any VM.
//! Memory files are on the tmpfs too. Disks are on the store's file system.

mod agent;
mod api;
mod vm;

use std::{
    fs::{self, File},
    path::{self, PathBuf},
    time::Duration,
};

use anyhow::Result;
use sandtree_client::proto::Defaults;
use serde_json::json;
use tempfile::TempDir;
pub use vm::{Vm, VmFiles};

use crate::{
    disk::Disk,
    host::{DaemonHost, Scratch},
    product::Product,
    workload,
};

/// For any one answer. No run that succeeds waits this out.
const LIMIT: Duration = Duration::from_secs(900);

/// What the product boots with.
pub struct Bare {
    runtime_dir: PathBuf,
    image: PathBuf,
    defaults: Defaults,
    warm_script: String,
    /// Firecracker 1.13 renamed it.
    tracking_field: &'static str,
}

/// A snapshot that can be restored.
pub struct BareSnapshot {
    /// Holds `state` and `memory`.
    folder: TempDir,
    disk: Disk,
}

impl BareSnapshot {
    fn file(&self, name: &str) -> Result<PathBuf> {
        Ok(path::absolute(self.folder.path().join(name))?)
    }

    /// One that can be written to without changing this one.
    pub fn copy(&self) -> Result<Self> {
        let copy = Self { folder: TempDir::new_in(Scratch::TMPFS)?, disk: self.disk.reflink()? };
        for name in ["state", "memory"] {
            vm::copy_data(&File::open(self.file(name)?)?, &File::create(copy.file(name)?)?)?;
        }
        Ok(copy)
    }
}

impl Bare {
    pub fn matching(product: &Product, host: &DaemonHost) -> Result<Self> {
        let old = product.firecracker_version.trim_start_matches('v').starts_with("1.12.");
        Ok(Self {
            runtime_dir: host.runtime_dir.clone(),
            image: product.base_image(host)?,
            defaults: product.base.defaults.clone().unwrap_or_default(),
            warm_script: product.base.warm_script.clone(),
            tracking_field: if old { "enable_diff_snapshots" } else { "track_dirty_pages" },
        })
    }

    /// Boots and warms a guest as the daemon does a template's. Gives its snapshot, and the VM, which runs on.
    pub fn boot(&self, memory_mib: u32) -> Result<(BareSnapshot, Vm<'_>)> {
        let boot_args = fs::read_to_string(self.runtime_dir.join("boot-args"))?;
        let source = json!({
            "kernel_image_path": self.runtime_dir.join("vmlinux"),
            "initrd_path": self.runtime_dir.join("initramfs.cpio"),
            "boot_args": boot_args.trim(),
        });
        let mut vm = VmFiles::new(self, Disk::format()?)?.start(|api| {
            let machine = json!({ "vcpu_count": 1, "mem_size_mib": memory_mib, "track_dirty_pages": true });
            api.put("/machine-config", machine)?;
            api.put("/boot-source", source)?;
            for (name, shared) in [("image", true), ("disk", false)] {
                let drive = json!({
                    "drive_id": name,
                    "path_on_host": name,
                    "is_read_only": shared,
                    "is_root_device": false,
                    "cache_type": if shared { "Unsafe" } else { "Writeback" },
                });
                api.put(&format!("/drives/{name}"), drive)?;
            }
            api.put("/vsock", json!({ "guest_cid": 3, "uds_path": "vsock" }))?;
            api.put("/actions", json!({ "action_type": "InstanceStart" }))
        })?;
        vm.run_as("0", "/", &["/bin/sh", "-c", &workload::warm_script(&self.warm_script, memory_mib)])?;
        // A VM's first Diff is complete.
        let mut saved = BareSnapshot { folder: TempDir::new_in(Scratch::TMPFS)?, disk: vm.vm_files.disk.reflink()? };
        vm.save_onto(&mut saved)?;
        vm.reconnect()?;
        Ok((saved, vm))
    }

    /// Gets a folder and a disk ready for a restore, which is not counted as part of it.
    pub fn vm_files(&self, saved: &BareSnapshot) -> Result<VmFiles<'_>> {
        VmFiles::new(self, saved.disk.reflink()?)
    }
}
