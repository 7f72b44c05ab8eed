//! The boundary between a node and the engine that runs its sandboxes.
//!
//! A [`Backend`] starts [`Instance`]s: isolated machines, each with a guest agent inside. It owns their processes,
//! their disks and the form in which their memory is saved. It knows nothing of sandboxes or tenants, and the code above
//! it knows nothing of VMs, vsock or page files.

mod backend;
mod instance;
mod records;
mod size;

pub use backend::{Backend, BootDisk, Capabilities, InstanceUsage, RestoreOptions};
pub use instance::{Capture, Committed, Describe, Dialer, Instance, InstanceSpec, SandboxLimits, Stream, Verification};
pub use records::{CrashCause, InstanceId, InstanceRecord, Runtime};
pub use size::{Size, SizeOptions};
