//! A sandbox's commands in one epoch.
//!
//! A rollback rewinds the guest, so the daemon keeps what must not rewind: output, request ids and time-outs.
//! A supervisor task per command moves its output from the guest into two logs, and readers read only those.
//! All of it is in files that survive a restart of the daemon, but not necessarily a power cut.

mod command;
mod dropped;
mod reader;
mod record;
mod spent;
mod supervisor;
mod table;
mod witness;

pub use command::Command;
pub use reader::{Event, Follow, Reader};
pub use record::{Cause, CommandId, Record, Spec, Terminal};
pub use table::Commands;
