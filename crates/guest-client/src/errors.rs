//! Errors that come from a guest.

use sandtree_common::Error;

use crate::wire;

/// A guest may blame its workload, but may not pass for the daemon by saying, for one, that an epoch has ended.
pub fn guest_error(mut failure: wire::Failure) -> Error {
    use sandtree_common::Reason::*;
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
