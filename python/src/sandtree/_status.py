"""The one place where a gRPC status becomes an exception."""

from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from sandtree import _proto as pb
from sandtree import errors
from sandtree._wire import A

BY_REASON: dict[str, type[errors.SandtreeError]] = {
    "INVALID_ARGUMENT": errors.InvalidArgumentError,
    "UNAUTHENTICATED": errors.AuthenticationError,
    "SANDBOX_NOT_FOUND": errors.NotFoundError,
    "SNAPSHOT_NOT_FOUND": errors.NotFoundError,
    "TEMPLATE_NOT_FOUND": errors.NotFoundError,
    "IMAGE_NOT_FOUND": errors.NotFoundError,
    "COMMAND_NOT_FOUND": errors.NotFoundError,
    "NAME_TAKEN": errors.NameTakenError,
    "WRONG_STATE": errors.WrongStateError,
    "LIMIT_REACHED": errors.LimitReachedError,
    "EPOCH_ENDED": errors.EpochEndedError,
    "PERMISSION_DENIED": errors.PermissionDeniedError,
    "RATE_LIMITED": errors.RateLimitedError,
    "QUOTA_EXCEEDED": errors.QuotaExceededError,
    "TOKEN_NOT_FOUND": errors.NotFoundError,
    "SECRET_NOT_FOUND": errors.NotFoundError,
    "CONTEXT_NOT_FOUND": errors.NotFoundError,
    "TENANT_NOT_FOUND": errors.TenantNotFoundError,
    "PROGRAM_NOT_FOUND": errors.ProgramNotFoundError,
    "PROGRAM_NOT_EXECUTABLE": errors.ProgramNotExecutableError,
    "USER_NOT_FOUND": errors.UserNotFoundError,
    "BAD_WORKING_FOLDER": errors.BadWorkingFolderError,
    "GUEST_EXHAUSTED": errors.GuestExhaustedError,
    "INPUT_CLOSED": errors.InputClosedError,
    "BUILD_FAILED": errors.BuildFailedError,
    "LANGUAGE_MISSING": errors.LanguageMissingError,
    "INTERPRETER_FAILED": errors.InterpreterFailedError,
    "NO_DESKTOP": errors.NoDesktopError,
    "FILE_NOT_FOUND": errors.PathNotFoundError,
    "FILE_EXISTS": errors.PathExistsError,
    "IS_A_FOLDER": errors.IsAFolderError,
    "NOT_A_FOLDER": errors.NotAFolderError,
    "FOLDER_NOT_EMPTY": errors.FolderNotEmptyError,
    "FILE_PERMISSION": errors.FilePermissionError,
    "NO_SPACE": errors.NoSpaceError,
    "NOT_A_REGULAR_FILE": errors.NotARegularFileError,
    "FILE_ERROR": errors.GuestOSError,
    "PORT_CLOSED": errors.PortClosedError,
    "PORT_TAKEN": errors.PortTakenError,
    "CONNECTION_LOST": errors.ConnectionLostError,
    "SANDBOX_FAILED": errors.SandboxFailedError,
    "GUEST_UNRESPONSIVE": errors.GuestUnresponsiveError,
    "HOST_FULL": errors.HostFullError,
    "INCOMPATIBLE": errors.IncompatibleError,
    "PROCESS_NOT_SAVED": errors.ProcessNotSavedError,
    "DAMAGED": errors.DamagedError,
    "SHUTTING_DOWN": errors.ServiceError,
    "INTERNAL": errors.ServiceError,
}

# For reasons that are newer than this SDK.
_BY_CODE: dict[str, type[errors.SandtreeError]] = {
    "INVALID_ARGUMENT": errors.InvalidArgumentError,
    "OUT_OF_RANGE": errors.InvalidArgumentError,
    "UNAUTHENTICATED": errors.AuthenticationError,
    "NOT_FOUND": errors.NotFoundError,
    "ALREADY_EXISTS": errors.CallerError,
    "PERMISSION_DENIED": errors.PermissionDeniedError,
    "FAILED_PRECONDITION": errors.CallerError,
}

# grpcio says only in words that a stream was cut, or that nothing was sent. If its words change, fewer calls are
# tried again, which is safe.
_CUT = ("RST_STREAM", "Stream removed")
_NEVER_SENT = "failed to connect to all addresses"
_UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "verification check failed", "is not in peer certificate")


def _detail(error: grpc.RpcError, kind: type[A]) -> A | None:
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            with suppress(DecodeError):
                for detail in pb.Status.FromString(value).details:
                    if detail.type_url.endswith(f"/google.rpc.{kind.DESCRIPTOR.name}"):
                        return kind.FromString(detail.value)
    return None


def from_rpc(error: grpc.RpcError, url: str) -> errors.SandtreeError:
    code = error.code().name
    message = error.details() or code
    if (info := _detail(error, pb.ErrorInfo)) and info.domain == "sandtree":
        kind = BY_REASON.get(info.reason) or _BY_CODE.get(code, errors.ServiceError)
        if kind is errors.SandboxFailedError and info.metadata.get("cause") == "guest":
            kind = errors.GuestCrashedError
        made = kind(message, info.reason, code, info.metadata)
        if isinstance(made, errors.RateLimitedError) and (retry := _detail(error, pb.RetryInfo)):
            made.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
        return made
    if code == "UNAVAILABLE" or any(words in message for words in _CUT):
        text = f"no answer from the daemon at {url} ({message}); if it isn't running, run `sandtree up`"
        if any(words in message for words in _UNTRUSTED):
            text = (
                f"the certificate of {url} is not trusted ({message}); "
                "it must name that host, and come from an issuer that the system or SANDTREE_CA_FILE has"
            )
        unreachable = errors.UnreachableError(text, code="UNAVAILABLE")
        unreachable.sent = _NEVER_SENT not in message
        return unreachable
    return _BY_CODE.get(code, errors.ServiceError)(message, code=code)
