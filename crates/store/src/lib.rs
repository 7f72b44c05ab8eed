//! Sandtree's store: the catalog, the snapshot tree, memory layers, disks, blobs, and their collection.
//!
//! It knows nothing of VMs or of the protocol. The daemon's own facts are stored as opaque text (`meta`). Every call
//! blocks, and a [`Store`] may be used from any number of threads. `docs/storage.md` describes the formats.
//!
//! Every sandbox, snapshot, template and request has a tenant. A call that takes a [`Tenant`] finds only what that tenant
//! may see; one that takes just an id trusts its caller.
//!
//! Two rules make it safe against crashes. Files are durable before the row that names them, and the removal of a row
//! is durable before its files go. So a crash leaves at worst files that nothing names, which [`Store::open`] removes.
//!
//! The modules form four layers, and each uses only those before it:
//!
//! 1. files and formats: `files`, `extents`, `blocks`, `node`, `layer`, `layer_reader`, `index`, `pack`, `disk`;
//! 2. shared state: `catalog`, `charges`, `pin_table`, `flat_cache` and `drives`, which `store` opens and owns;
//! 3. what is stored: `blobs`, `records`, `pin`, `flat`;
//! 4. operations: `folder`, `draft`, `transfer`, `collect`, `prune`, `usage`, `fsck`.

mod artifacts;
mod blobs;
mod blocks;
mod catalog;
mod charges;
mod collect;
mod disk;
mod draft;
mod drives;
mod durable;
mod error;
mod extents;
mod files;
mod flat;
mod flat_cache;
mod folder;
mod fsck;
mod ids;
mod index;
mod layer;
mod layer_reader;
pub mod limits;
pub mod loop_device;
mod node;
mod pack;
mod pin;
mod pin_table;
pub mod pool;
mod prune;
mod records;
mod store;
#[cfg(test)]
mod tests;
mod transfer;
mod usage;

pub use artifacts::{Artifacts, VM_STATE};
pub use blobs::{BlobPin, BlobWriter};
pub use collect::{CollectOptions, Collected};
pub use disk::clone_disk;
pub use draft::{Draft, Memory, NewSnapshot};
pub use durable::Durability;
pub use error::{Error, Result};
pub use extents::holes_are_exact;
pub use fsck::{DamagedSnapshot, FsckReport};
pub use ids::{Digest, Name, SandboxId, SnapshotId, SnapshotRef, Tenant};
pub use pack::PackStats;
pub use pin::Pin;
pub use records::requests::Request;
pub use records::sandboxes::{Sandbox, SandboxChange, SandboxState};
pub use records::snapshots::{Labels, Snapshot, SnapshotFilter};
pub use records::templates::{NewTemplate, Template, TemplateRoot};
pub use store::Store;
pub use transfer::{Import, ImportOptions};
pub use usage::{DiskUsage, TenantDiskUsage};

/// The unit in which memory is stored, and in which memory and disks are checksummed.
pub const PAGE_SIZE: usize = 4096;
const PAGE: u64 = PAGE_SIZE as u64;

/// For counts that the limits keep far below any `usize`.
fn to_usize(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}
