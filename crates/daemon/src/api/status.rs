//! The one place where an error becomes a gRPC status.

use std::collections::HashMap;

use sandtree_common::{Error, Reason, redact};
use sandtree_proto::v1;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// A status travels in a header, escaped, and clients refuse headers past 8 KiB.
const MAX_MESSAGE_BYTES: usize = 1200;

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidArgument => Code::InvalidArgument,
        Unauthenticated => Code::Unauthenticated,
        SandboxNotFound | SnapshotNotFound | TemplateNotFound | ImageNotFound | CommandNotFound | ProgramNotFound
        | UserNotFound | FileNotFound | TokenNotFound | SecretNotFound | ContextNotFound | TenantNotFound => {
            Code::NotFound
        }
        NameTaken | FileExists | PortTaken => Code::AlreadyExists,
        WrongState | ProgramNotExecutable | BadWorkingFolder | InputClosed | IsAFolder | NotAFolder
        | FolderNotEmpty | NotARegularFile | FileError | PortClosed | BuildFailed | SandboxFailed | Incompatible
        | LanguageMissing | InterpreterFailed | NoDesktop | ProcessNotSaved => Code::FailedPrecondition,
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

pub fn to_status(error: Error) -> Status {
    if error.reason == Reason::Internal {
        tracing::error!(cause = redact::detail(&error.message).as_str(), "a call failed");
    }
    let metadata: HashMap<_, _> = error.metadata.clone().map(|(key, value)| (key.into(), value)).into_iter().collect();
    let details = ErrorDetails::with_error_info(error.reason_name(), v1::ERROR_DOMAIN, metadata);
    Status::with_error_details(code(error.reason), shortened(&error.message), details)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_the_status_code_that_the_protocol_states() {
        let protocol = include_str!("../../../../proto/sandtree/v1/errors.proto");
        let stated = protocol.lines().filter_map(|line| line.trim().split_once("; // "));
        let mut checked = 0;
        for (declaration, code) in stated {
            let name = declaration.split(' ').next().unwrap();
            let status = to_status(Error::new(Reason::from_str_name(name).unwrap(), "why"));
            assert_eq!(format!("{:?}", status.code()).to_uppercase(), code.replace('_', ""), "{name}");
            assert_eq!(format!("ERROR_REASON_{}", status.get_details_error_info().unwrap().reason), name);
            checked += 1;
        }
        assert_eq!(checked, (1..1000).filter(|&number| Reason::try_from(number).is_ok()).count());
    }

    #[test]
    fn a_long_message_keeps_its_start_and_its_end() {
        let status = to_status(Error::invalid(format!("start{}end", "é".repeat(100_000))));
        assert!(status.message().starts_with("start") && status.message().ends_with("end"));
        assert!(status.message().len() < 1300);
    }
}
