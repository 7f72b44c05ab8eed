//! The reason that a failed build gives.

use sandtree_client::{ErrorReason, Fault};
use sandtree_proto::builder::v1::Failure;

/// An error that has a reason of its own. Any other is `BUILD_FAILED`.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct BuildError(pub ErrorReason, pub String);

pub fn invalid(message: impl Into<String>) -> anyhow::Error {
    BuildError(ErrorReason::InvalidArgument, message.into()).into()
}

pub fn no_image(message: impl Into<String>) -> anyhow::Error {
    BuildError(ErrorReason::ImageNotFound, message.into()).into()
}

pub fn reason(error: &anyhow::Error) -> ErrorReason {
    let of_daemon = |error: &sandtree_client::Error| (error.fault() != Fault::Workload).then(|| error.reason());
    let found = error.downcast_ref::<BuildError>().map(|error| error.0).or_else(|| of_daemon(error.downcast_ref()?));
    found.filter(|reason| *reason != ErrorReason::Unspecified).unwrap_or(ErrorReason::BuildFailed)
}

pub fn describe(error: &anyhow::Error) -> Failure {
    let message = format!("{error:#}");
    // It may quote an image or a Dockerfile at any length, and has to fit in a message.
    Failure { reason: reason(error).into(), message: message[..message.floor_char_boundary(64 << 10)].into() }
}
