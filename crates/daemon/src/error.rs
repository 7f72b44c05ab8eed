//! The one error that calls return, and the one place where it becomes a gRPC status.

use std::{any::Any, collections::HashMap, fmt, io};

use futures::FutureExt;
pub use sandtree_proto::v1::ErrorReason as Reason;
use sandtree_proto::v1::{ERROR_DOMAIN, ERROR_REASON_PREFIX};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// A status travels in a header, escaped, and clients refuse headers past 8 KiB.
const MAX_MESSAGE_BYTES: usize = 1200;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub reason: Reason,
    pub message: String,
    /// A key and a value for programs, such as `errno`.
    pub metadata: Option<(&'static str, String)>,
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

    /// Puts what we were doing in front of the cause.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    /// A fault of the host, with its whole chain of causes.
    pub fn of_host(error: &(dyn std::error::Error + 'static)) -> Self {
        let chain = || std::iter::successors(Some(error), |error| error.source());
        let full = chain().filter_map(|error| error.downcast_ref::<io::Error>()).any(|error| {
            matches!(
                error.kind(),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::OutOfMemory
            )
        });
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

host_errors!(io::Error, sandtree_vm::Error, sandtree_net::Error, serde_json::Error, tokio::task::JoinError);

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

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidArgument => Code::InvalidArgument,
        Unauthenticated => Code::Unauthenticated,
        SandboxNotFound | SnapshotNotFound | TemplateNotFound | ImageNotFound | CommandNotFound | ProgramNotFound
        | UserNotFound | FileNotFound | TokenNotFound | SecretNotFound | ContextNotFound => Code::NotFound,
        NameTaken | FileExists | PortTaken => Code::AlreadyExists,
        WrongState | ProgramNotExecutable | BadWorkingFolder | InputClosed | IsAFolder | NotAFolder
        | FolderNotEmpty | NotARegularFile | FileError | PortClosed | BuildFailed | SandboxFailed | Incompatible
        | LanguageMissing | InterpreterFailed | NoDesktop => Code::FailedPrecondition,
        LimitReached | RateLimited | QuotaExceeded | GuestExhausted | NoSpace | HostFull => Code::ResourceExhausted,
        EpochEnded | ConnectionLost => Code::Aborted,
        PermissionDenied | FilePermission => Code::PermissionDenied,
        GuestUnresponsive => Code::DeadlineExceeded,
        Damaged => Code::DataLoss,
        ShuttingDown => Code::Unavailable,
        Internal | Unspecified => Code::Internal,
    }
}

/// Keeps both ends of a long message: the start says what we did, and the end says why it failed.
fn shortened(message: &str) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.into();
    }
    let half = MAX_MESSAGE_BYTES / 2;
    let (start, end) = (message.floor_char_boundary(half), message.ceil_char_boundary(message.len() - half));
    format!("{} ... {}", &message[..start], &message[end..])
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        if error.reason == Reason::Internal {
            tracing::error!(cause = crate::redact::detail(&error.message).as_str(), "a call failed");
        }
        let reason = error.reason.as_str_name().trim_start_matches(ERROR_REASON_PREFIX);
        let metadata: HashMap<_, _> = error.metadata.map(|(key, value)| (key.into(), value)).into_iter().collect();
        let details = ErrorDetails::with_error_info(reason, ERROR_DOMAIN, metadata);
        Self::with_error_details(code(error.reason), shortened(&error.message), details)
    }
}

/// Runs file or catalog work off the async threads.
pub async fn blocking<T, E>(work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static) -> Result<T>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    // With the types erased, tokio's task code is compiled once, and not for each of a hundred callers.
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(work()));
    let result = tokio::task::spawn_blocking(work).await?.downcast::<std::result::Result<T, E>>();
    result.map_err(|_| Error::internal("a task returned the wrong type"))?.map_err(Into::into)
}

/// Runs work to its end even if the client hangs up, so that it never stops half way.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work.boxed()).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_the_status_code_that_the_protocol_states() {
        let protocol = include_str!("../../../proto/sandtree/v1/errors.proto");
        let stated = protocol.lines().filter_map(|line| line.trim().split_once("; // "));
        let mut checked = 0;
        for (declaration, code) in stated {
            let name = declaration.split(' ').next().unwrap();
            let status = Status::from(Error::new(Reason::from_str_name(name).unwrap(), "why"));
            assert_eq!(format!("{:?}", status.code()).to_uppercase(), code.replace('_', ""), "{name}");
            assert_eq!(format!("ERROR_REASON_{}", status.get_details_error_info().unwrap().reason), name);
            checked += 1;
        }
        assert_eq!(checked, (1..1000).filter(|&number| Reason::try_from(number).is_ok()).count());
    }

    #[test]
    fn a_long_message_keeps_its_start_and_its_end() {
        let status = Status::from(Error::invalid(format!("start{}end", "é".repeat(100_000))));
        assert!(status.message().starts_with("start") && status.message().ends_with("end"));
        assert!(status.message().len() < 1300);
    }
}
