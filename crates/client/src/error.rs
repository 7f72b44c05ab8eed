//! What can go wrong, and whose fault it is.

use std::{
    error::Error as _,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use sandtree_proto::v1::{ERROR_DOMAIN, ERROR_REASON_PREFIX, ErrorReason};
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Messages can quote text that a guest chose: escape them before they reach a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon answered with an error. See [`Error::reason`].
    #[error("{}", if .0.message().is_empty() { .0.code().description() } else { .0.message() })]
    Daemon(Box<Status>),
    /// No daemon has left its address in the home.
    #[error("no daemon is set up in {}; run `sandtree up`", .home.display())]
    #[non_exhaustive]
    NoDaemon { home: PathBuf },
    /// The daemon did not answer, or stopped answering. If the request was `sent`, it may have taken effect.
    #[error("no answer from the daemon at {url} ({cause}); if it isn't running, run `sandtree up`")]
    #[non_exhaustive]
    Unreachable { url: String, cause: String, sent: bool },
    /// The server at the address failed the TLS handshake, so it was sent nothing.
    #[error("no secure connection to {url}: {cause}")]
    #[non_exhaustive]
    Tls { url: String, cause: String },
    /// An address, token or argument that can't be used.
    #[error("{0}")]
    Invalid(String),
    /// A local file, folder or reader failed.
    #[error("{action}")]
    #[non_exhaustive]
    Local { action: String, source: io::Error },
    /// The guest sent something malformed, unsafe or too large.
    #[error("refused what the sandbox sent: {0}")]
    Refused(String),
    /// A command or a cell was given no time-out, and reached the sandbox's. It may have done part of its work.
    #[error("it was stopped at the sandbox's default time-out; give it a time-out of its own, or 0 for none")]
    TimedOut,
    /// A command ran to its end, but printed more than a result holds.
    #[error(
        "the command ended with exit code {exit_code}, but {dropped_bytes} bytes are missing from its output; \
         have it print less, or write to a file"
    )]
    #[non_exhaustive]
    OutputCut { exit_code: i32, dropped_bytes: u64 },
    /// The daemon's answer breaks the protocol.
    #[error("the daemon broke the protocol: {0}")]
    Protocol(String),
}

/// Who has to act for a failed call to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The request, the caller's files, or the caller's own rollback.
    Caller,
    /// What is or runs in the sandbox: a missing program or file, a permission, a full disk.
    Workload,
    /// The daemon, its host, the VM or the connection.
    Sandtree,
}

impl Error {
    /// The daemon's reason. `Unspecified` if it gave none, or one that this version doesn't know.
    pub fn reason(&self) -> ErrorReason {
        self.info()
            .and_then(|info| ErrorReason::from_str_name(&format!("{ERROR_REASON_PREFIX}{}", info.reason)))
            .unwrap_or_default()
    }

    /// A value from the error's details, such as `errno`, or a failed sandbox's `cause`.
    pub fn metadata(&self, key: &str) -> Option<String> {
        self.info()?.metadata.remove(key)
    }

    /// How long the daemon asked us to wait before trying again, if it did.
    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Daemon(status) = self else { return None };
        status.get_details_retry_info()?.retry_delay
    }

    /// The daemon's status code, or the nearest one for an error that arose here.
    pub fn code(&self) -> Code {
        match self {
            Self::Daemon(status) => status.code(),
            Self::NoDaemon { .. } | Self::Unreachable { .. } => Code::Unavailable,
            Self::Invalid(_) => Code::InvalidArgument,
            Self::Tls { .. } | Self::Local { .. } | Self::Refused(_) => Code::FailedPrecondition,
            Self::TimedOut => Code::DeadlineExceeded,
            Self::OutputCut { .. } => Code::OutOfRange,
            Self::Protocol(_) => Code::Internal,
        }
    }

    pub fn fault(&self) -> Fault {
        match self {
            Self::Invalid(_) | Self::Tls { .. } | Self::Local { .. } => Fault::Caller,
            Self::Refused(_) | Self::TimedOut | Self::OutputCut { .. } => Fault::Workload,
            Self::NoDaemon { .. } | Self::Unreachable { .. } | Self::Protocol(_) => Fault::Sandtree,
            // errors.proto numbers its reasons in these groups.
            Self::Daemon(status) => match (self.reason() as i32, status.code()) {
                (1..20, _) => Fault::Caller,
                (20..60, _) => Fault::Workload,
                _ if self.metadata("cause").is_some_and(|cause| cause == "guest") => Fault::Workload,
                (0, Code::InvalidArgument | Code::NotFound | Code::AlreadyExists | Code::OutOfRange) => Fault::Caller,
                (0, Code::Unauthenticated | Code::PermissionDenied | Code::FailedPrecondition) => Fault::Caller,
                _ => Fault::Sandtree,
            },
        }
    }

    fn info(&self) -> Option<tonic_types::ErrorInfo> {
        let Self::Daemon(status) = self else { return None };
        status.get_details_error_info().filter(|info| info.domain == ERROR_DOMAIN)
    }

    pub(crate) fn is_transient(&self) -> bool {
        self.code() == Code::Unavailable || self.reason() == ErrorReason::RateLimited
    }

    /// The request is known to have had no effect, and may do better later.
    pub(crate) fn had_no_effect(&self) -> bool {
        matches!(self, Self::Unreachable { sent: false, .. }) || self.reason() == ErrorReason::RateLimited
    }

    /// A status that came over the wire has no source. One that tonic made of a transport error has.
    pub(crate) fn from_status(status: Status, url: &str) -> Self {
        let causes: Vec<_> = std::iter::successors(status.source(), |&cause| cause.source()).collect();
        match causes.last() {
            None => Self::Daemon(Box::new(status)),
            Some(root) if is_tls_refusal(*root) => Self::Tls { url: url.to_owned(), cause: root.to_string() },
            Some(root) => Self::Unreachable {
                url: url.to_owned(),
                cause: root.to_string(),
                sent: !causes.iter().any(|cause| cause.is::<tonic::ConnectError>()),
            },
        }
    }

    pub(crate) fn local<E: Into<io::Error>>(verb: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |source| Self::Local { action: format!("can't {verb} {}", path.display()), source: source.into() }
    }
}

/// The server answered, but not as one that we can trust with a token. Trying again won't help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct TlsRefusal(pub String);

fn is_tls_refusal(cause: &(dyn std::error::Error + 'static)) -> bool {
    cause.downcast_ref().and_then(io::Error::get_ref).is_some_and(|inner| inner.is::<TlsRefusal>())
}

/// A field that the protocol promises.
pub(crate) fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| Error::Protocol(format!("its answer has no {}", std::any::type_name::<T>())))
}
