//! The boundary between a node and the engine that runs its sandboxes.
//!
//! A [`Backend`] starts [`Instance`]s: isolated machines, each with a guest agent inside. It owns their processes,
//! their disks and the form in which their memory is saved. It knows nothing of sandboxes or tenants, and the code above
//! it knows nothing of VMs, containers or page files. What every backend needs of the host is here too.

mod backend;
mod cpu;
mod instance;
mod programs;
mod records;
mod size;
mod uids;

pub use backend::{Backend, BootDisk, Capabilities, Features, InstanceUsage, RestoreOptions};
pub use cpu::cpu_kind;
pub use instance::{
    Capture, CaptureOptions, Committed, Describe, Dialer, Instance, InstanceSpec, SandboxLimits, Stream, Verification,
};
pub use programs::{format_disk, run_program, wait_within};
pub use records::{CrashCause, InstanceId, InstanceRecord, Runtime};
pub use size::{Size, SizeOptions};
pub use uids::{Lease, Uids};
