//! Who takes the space in the store's file system.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::blocks::BlockSet;
use crate::catalog::{Sql, count};
use crate::error::Context;
use crate::{Digest, Result, Store, Tenant, files};

/// Every block is counted once, for the oldest thing that has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    /// Of the whole file system, which may hold other files too.
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub tenants: BTreeMap<Tenant, TenantDiskUsage>,
    /// Blobs that no tenant brought, such as kernels.
    pub runtime_bytes: u64,
    /// Flat files, spare clones, drives, and other files in `tmp/`.
    pub cache_bytes: u64,
    pub catalog_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TenantDiskUsage {
    /// Its layers.
    pub memory_bytes: u64,
    /// Its snapshots' disks.
    pub disk_bytes: u64,
    /// The blobs that it was the first to bring.
    pub image_bytes: u64,
    /// The blocks that only its running sandboxes have.
    pub live_disk_bytes: u64,
}

impl Store {
    /// Lists the extents of every file, so it takes a while. `live_disks` are in the store's file system.
    pub fn disk_usage(&self, live_disks: &[(Tenant, File)]) -> Result<DiskUsage> {
        let layout = &self.0.layout;
        let (blobs, layers, disks) = self.0.catalog.read(|db| {
            let sql = "SELECT digest, (SELECT tenant FROM images WHERE digest = b.digest ORDER BY added) FROM blobs b";
            let blobs: Vec<(Digest, Option<Tenant>)> = db.all(sql, [], |row| row.try_into())?;
            let owners = |sql| db.all(sql, [], |row| Ok((count(row, 0)?, row.get::<_, Tenant>(1)?)));
            let layers = owners("SELECT seq, tenant FROM layers")?;
            Ok((blobs, layers, owners("SELECT seq, tenant FROM snapshots ORDER BY seq")?))
        })?;
        let (mut usage, mut counted) = (DiskUsage::default(), BlockSet::default());
        let mut measure = |path: &Path| match File::open(path) {
            // It has been collected meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            file => counted.add_file(&file.at("open", path)?),
        };
        for (digest, tenant) in blobs {
            let bytes = measure(&layout.blob(&digest))?;
            match tenant {
                Some(tenant) => usage.tenants.entry(tenant).or_default().image_bytes += bytes,
                None => usage.runtime_bytes += bytes,
            }
        }
        for (seq, tenant) in layers {
            usage.tenants.entry(tenant).or_default().memory_bytes += measure(&layout.layer(seq))?;
        }
        for (seq, tenant) in disks {
            usage.tenants.entry(tenant).or_default().disk_bytes += measure(&layout.disk(seq))?;
        }
        for folder in [&layout.flat, &layout.tmp] {
            for entry in fs::read_dir(folder).at("list", folder)? {
                usage.cache_bytes += measure(&entry.at("list", folder)?.path())?;
            }
        }
        // Closing a descriptor of the catalog would release SQLite's lock on it, so these are not opened.
        for path in [layout.catalog(), layout.catalog().with_extension("db-wal")] {
            usage.catalog_bytes += fs::metadata(path).map_or(0, |found| found.blocks() * 512);
        }
        for (tenant, disk) in live_disks {
            usage.tenants.entry(tenant.clone()).or_default().live_disk_bytes += counted.add_file(disk)?;
        }
        (usage.total_bytes, usage.free_bytes) = (files::total_bytes(&self.0.data_folder)?, self.free_bytes()?);
        Ok(usage)
    }
}
