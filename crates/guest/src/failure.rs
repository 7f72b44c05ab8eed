//! Failures as the daemon sees them.

use std::{fmt::Display, io};

use sandtree_proto::guest::v1::Failure;
pub use sandtree_proto::v1::ErrorReason as Reason;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Messages quote requests, and must still fit in a frame.
const MAX_MESSAGE_BYTES: usize = 12 << 10;

pub fn failure(reason: Reason, message: impl Into<String>) -> Failure {
    let mut message = message.into();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    Failure { reason: reason.into(), message, errno: 0 }
}

pub fn invalid(message: impl Into<String>) -> Failure {
    failure(Reason::InvalidArgument, message)
}

/// A failed system call. Running out of something is the cause whatever the step, so it overrides `reason`.
pub fn os_failure(reason: Reason, what: impl Display, error: impl Into<io::Error>) -> Failure {
    let error = error.into();
    let errno = error.raw_os_error().unwrap_or(if reason == Reason::NoSpace { libc::ENOSPC } else { 0 });
    let reason = match errno {
        libc::ENOMEM | libc::EMFILE | libc::ENFILE => Reason::GuestExhausted,
        _ => reason,
    };
    Failure { errno, ..failure(reason, format!("{what}: {error}")) }
}

/// Writes a line on the console. Unlike `eprintln!`, it can't panic.
pub fn log(message: impl Display) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("sandtree-guest: {message}\n").as_bytes());
}
