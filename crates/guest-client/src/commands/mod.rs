//! A sandbox's commands in one epoch.
//!
//! A rollback rewinds the guest, so the daemon keeps what must not rewind: output, request ids and time-outs.
//! A supervisor task per command moves its output from the guest into two logs, and readers read only those.
//! All of it is in files that survive a restart of the daemon, but not necessarily a power cut.

mod command;
mod completed;
mod evicted;
mod owner;
mod reader;
mod record;
mod supervisor;
mod table;

pub use command::{Command, Phase};
pub use owner::CommandOwner;
pub use reader::{Event, Follow, Reader};
pub use record::{Cause, CommandId, CommandRecord, CommandSpec, Terminal};
pub use table::Commands;
