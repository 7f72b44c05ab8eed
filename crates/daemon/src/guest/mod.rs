//! Talking to the agent in a guest; `proto/sandtree/guest/v1/agent.proto` is the other half of this text.
//!
//! Snapshots cut vsock connections, and this is the only module that knows. Callers put requests on a [`Link`],
//! which lasts an epoch. A [`Connection`] carries the link to one VM, and repeats what was not answered.
//! All that comes back is hostile: it has a size limit, and a deadline or a heartbeat.

mod connection;
mod errand;
mod frames;
mod link;
mod task;

pub use connection::{Connection, Dialer, Greeting, converse};
pub use errand::{Done, errand};
pub use frames::WatchEvents;
pub use link::Link;
pub use sandtree_proto::guest::v1 as wire;
pub use task::Task;

use crate::error::{Error, Reason};

/// A guest may blame its workload, but may not pass for the daemon by saying, for one, that an epoch has ended.
pub fn failure(mut failure: wire::Failure) -> Error {
    use Reason::*;
    failure.message = failure.message[..failure.message.floor_char_boundary(16 << 10)].into();
    let metadata = (failure.errno != 0).then(|| ("errno", failure.errno.to_string()));
    match failure.reason() {
        reason @ (InvalidArgument | LimitReached | CommandNotFound | ProgramNotFound | ProgramNotExecutable
        | UserNotFound | BadWorkingFolder | GuestExhausted | InputClosed | FileNotFound | FileExists
        | IsAFolder | NotAFolder | FolderNotEmpty | FilePermission | NoSpace | NotARegularFile
        | FileError | PortClosed | PortTaken | ConnectionLost) => Error { reason, message: failure.message, metadata },
        _ => Error::internal(failure.message).context("the guest agent failed"),
    }
}

pub fn unexpected() -> Error {
    Error::internal("the guest agent's answer does not fit the request")
}
