//! The one error that calls return.

use std::{fmt, io};

use sandtree_proto::v1;
pub use sandtree_proto::v1::ErrorReason as Reason;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// A key and a value for programs, such as `errno`.
    pub metadata: Option<(&'static str, String)>,
}

/// Returns an [`Error`] with this [`Reason`] and a formatted message.
#[macro_export]
macro_rules! bail {
    ($reason:ident, $($message:tt)+) => { return Err($crate::Error::new($crate::Reason::$reason, format!($($message)+))) };
}

/// Calls [`bail!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => { if !$condition { $crate::bail!($($error)+) } };
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), metadata: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidArgument, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(Reason::PermissionDenied, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(Reason::Internal, message)
    }

    pub fn limit_reached(message: impl Into<String>) -> Self {
        Self::new(Reason::LimitReached, message)
    }

    /// As the protocol spells it, such as `HOST_FULL`.
    pub fn reason_name(&self) -> &'static str {
        self.reason.as_str_name().trim_start_matches(v1::ERROR_REASON_PREFIX)
    }

    /// Puts what we were doing in front of the cause.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    /// A fault of the host, with its whole chain of causes.
    pub fn of_host(error: &(dyn std::error::Error + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |error| error.source());
        use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull};
        let mut kinds = chain().filter_map(|error| error.downcast_ref().map(io::Error::kind));
        let full = kinds.any(|kind| matches!(kind, StorageFull | QuotaExceeded | OutOfMemory));
        let message = chain().map(ToString::to_string).collect::<Vec<_>>().join(": ");
        Self::new(if full { Reason::HostFull } else { Reason::Internal }, message)
    }
}

macro_rules! host_errors {
    ($($kind:ty),*) => {$(
        impl From<$kind> for Error {
            fn from(error: $kind) -> Self {
                Self::of_host(&error)
            }
        }
    )*};
}

host_errors!(io::Error, sandtree_net::Error, serde_json::Error, tokio::task::JoinError);

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let is_full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
        Self { reason: if is_full { Reason::HostFull } else { Reason::Internal }, ..Self::of_host(&error) }
    }
}

impl From<sandtree_net::Invalid> for Error {
    fn from(error: sandtree_net::Invalid) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<sandtree_store::Error> for Error {
    fn from(error: sandtree_store::Error) -> Self {
        use sandtree_store::Error as Store;
        let reason = match &error {
            Store::NotFound { kind: "sandbox", .. } => Reason::SandboxNotFound,
            Store::NotFound { kind: "snapshot", .. } => Reason::SnapshotNotFound,
            Store::NotFound { kind: "template", .. } => Reason::TemplateNotFound,
            Store::NotFound { .. } => Reason::ImageNotFound,
            Store::NameTaken(_) => Reason::NameTaken,
            Store::NoSpace(_) => Reason::HostFull,
            Store::OverQuota { .. } => Reason::QuotaExceeded,
            Store::Damaged(_) => Reason::Damaged,
            Store::NewerFormat { .. } => Reason::Incompatible,
            Store::Invalid(_) => Reason::InvalidArgument,
            _ => return Self::of_host(&error),
        };
        Self::new(reason, error.to_string())
    }
}
