//! The error of a Firecracker that is too slow.

use std::{fmt, time::Duration};

use sandtree_common::Error;

pub fn timed_out(step: impl fmt::Display, limit: Duration) -> Error {
    Error::internal(format!("Firecracker did not {step} within {} s", limit.as_secs()))
}
