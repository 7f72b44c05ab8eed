//! Sandtree's store: the catalog, the snapshot tree, memory layers, disks, blobs, and their collection.
//!
//! It knows nothing of VMs or of the protocol. The daemon's own facts ride along as opaque text (`meta`). Every call
//! blocks, and a [`Store`] may be used from any number of threads. `docs/storage.md` describes the formats.
//!
//! Every sandbox, snapshot, template and request has a tenant. A call that takes a [`Tenant`] finds only what that tenant
//! may see; one that takes just an id trusts its caller.
//!
//! Two rules make it safe against crashes. Files are durable before the row that names them, and the removal of a row
//! is durable before its files go. So a crash leaves at worst files that nothing names, which [`Store::open`] removes.

mod blobs;
mod cache;
mod catalog;
mod collect;
mod disk;
mod draft;
mod drives;
mod durable;
mod error;
mod extents;
mod files;
mod flat;
mod fsck;
mod ids;
mod index;
mod layer;
mod layers;
pub mod limits;
mod pack;
mod pin;
pub mod pool;
mod store;
#[cfg(test)]
mod tests;
mod transfer;

pub use blobs::{BlobPin, BlobWriter};
pub use catalog::Durability;
pub use catalog::requests::Request;
pub use catalog::sandboxes::{Sandbox, SandboxChange, SandboxState};
pub use catalog::snapshots::{Labels, Snapshot, SnapshotFilter};
pub use catalog::templates::{NewTemplate, Template, TemplateRoot};
pub use collect::{CollectOptions, Collected};
pub use disk::clone_disk;
pub use draft::{Draft, NewSnapshot};
pub use error::{Error, Result};
pub use extents::holes_are_exact;
pub use fsck::{DamagedSnapshot, FsckReport};
pub use ids::{Digest, Name, SandboxId, SnapshotId, SnapshotRef, Tenant};
pub use pack::PackStats;
pub use pin::Pin;
pub use store::Store;
pub use transfer::{Import, ImportOptions};

/// The unit in which memory is stored, and in which memory and disks are checksummed.
pub const PAGE_SIZE: usize = 4096;
const PAGE: u64 = PAGE_SIZE as u64;

/// For counts that the limits keep far below any `usize`.
fn to_usize(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}
