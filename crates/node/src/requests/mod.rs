//! The use cases, as methods of one caller's [`RequestContext`] and of the handles that it gives out.

mod commands;
mod context;
mod files;
mod handle;
mod operations;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod tenants;

pub use commands::CommandHandle;
pub use context::RequestContext;
pub use files::FileTransfer;
pub use handle::SandboxHandle;
pub use operations::{DiskReport, NodeInfo};
pub use ports::ReversePortHandle;
pub use sandboxes::{CreateOptions, CreateSource, RolledBack, SandboxInfo};
pub use snapshots::{SnapshotInfo, SnapshotQuery};
pub use templates::{ImageUpload, TemplateInfo, TemplateSpec};
