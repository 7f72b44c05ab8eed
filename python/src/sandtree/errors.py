"""What can go wrong, and whose fault it is: every error is a CallerError, a WorkloadError or a ServiceError.

Messages can quote text that a guest chose. Failures of the caller's own files are plain `OSError`s.
"""

import errno as _errno
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from sandtree.types import Execution, RunResult


class SandtreeError(Exception):
    def __init__(
        self, message: str, reason: str = "", code: str = "", metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason
        """The daemon's reason, such as `SANDBOX_NOT_FOUND`. Empty if the error arose in the SDK."""
        self.code = code
        """The gRPC status code, such as `NOT_FOUND`. Empty if the error arose in the SDK."""
        self.metadata = dict(metadata or {})

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.reason, self.code, self.metadata), self.__dict__


class CallerError(SandtreeError):
    """The request can't be served as it is."""


class WorkloadError(SandtreeError):
    """The cause is what is or runs in the sandbox."""


class ServiceError(SandtreeError):
    """Sandtree's own failure: the daemon, its host, the VM or the connection."""


class InvalidArgumentError(CallerError, ValueError):
    pass


class AuthenticationError(CallerError):
    pass


class PermissionDeniedError(CallerError):
    """The token's role, or its limit to one sandbox, doesn't allow the call."""


class NotFoundError(CallerError, LookupError):
    """The tenant has no such sandbox, snapshot, template, image, command, context, token or secret; see `reason`."""


class TenantNotFoundError(NotFoundError):
    """There is no such tenant. Check `tenant=` and SANDTREE_TENANT, or make it with `create_tenant`."""


class NameTakenError(CallerError):
    pass


class WrongStateError(CallerError):
    pass


class LimitReachedError(CallerError):
    pass


class QuotaExceededError(LimitReachedError):
    """The tenant's sandboxes, memory or stored bytes."""


class RateLimitedError(LimitReachedError):
    """The tenant's request rate. The call did nothing."""

    retry_after: float = 0
    """How many seconds the daemon said to wait."""


class EpochEndedError(CallerError):
    """A rollback ended the history that the call belonged to."""


class CommandFailedError(WorkloadError):
    """Raised by `RunResult.check`."""

    result: "RunResult"


class CodeFailedError(WorkloadError):
    """Raised by `Execution.check`."""

    execution: "Execution"


class CommandTimeoutError(CommandFailedError):
    """A command was given no time-out, and reached the sandbox's. It may have done part of its work."""


class CodeTimeoutError(CodeFailedError):
    """A cell was given no time-out, and reached the sandbox's. It may have done part of its work."""


class OutputCutError(WorkloadError):
    """Output was asked for as a whole, and some of it was dropped."""


class LanguageMissingError(WorkloadError):
    """The image has no interpreter, or not this language."""


class InterpreterFailedError(WorkloadError):
    """A context did not start, or the interpreter itself has failed."""


class NoDesktopError(WorkloadError):
    """The image has no desktop, or its display doesn't answer."""


class BuildFailedError(WorkloadError):
    """A build's registry, image or step failed."""


class UserNotFoundError(WorkloadError):
    pass


class BadWorkingFolderError(WorkloadError):
    pass


class GuestExhaustedError(WorkloadError):
    """The guest has no memory, process ids or descriptors left."""


class RefusedError(WorkloadError):
    """The guest sent something malformed or unsafe."""


class TooLargeError(RefusedError):
    """The guest sent more than the call's limit."""


class GuestOSError(WorkloadError, OSError):
    """An error from the guest's kernel. Each subclass is also the built-in exception of its kind."""

    _number: ClassVar[int] = _errno.EIO

    def __init__(
        self, message: str, reason: str = "", code: str = "", metadata: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, reason, code, metadata)
        number = self.metadata.get("errno", "")
        self.errno = int(number) if number.isdecimal() else self._number
        self.strerror = message


class ProgramNotFoundError(GuestOSError, FileNotFoundError):
    _number = _errno.ENOENT


class ProgramNotExecutableError(GuestOSError, PermissionError):
    _number = _errno.EACCES


class InputClosedError(GuestOSError, BrokenPipeError):
    _number = _errno.EPIPE


class PathNotFoundError(GuestOSError, FileNotFoundError):
    _number = _errno.ENOENT


class PathExistsError(GuestOSError, FileExistsError):
    _number = _errno.EEXIST


class IsAFolderError(GuestOSError, IsADirectoryError):
    _number = _errno.EISDIR


class NotAFolderError(GuestOSError, NotADirectoryError):
    _number = _errno.ENOTDIR


class FolderNotEmptyError(GuestOSError):
    _number = _errno.ENOTEMPTY


class FilePermissionError(GuestOSError, PermissionError):
    _number = _errno.EACCES


class NoSpaceError(GuestOSError):
    _number = _errno.ENOSPC


class NotARegularFileError(GuestOSError):
    _number = _errno.EINVAL


class PortClosedError(GuestOSError, ConnectionRefusedError):
    _number = _errno.ECONNREFUSED


class PortTakenError(GuestOSError):
    _number = _errno.EADDRINUSE


class ConnectionLostError(GuestOSError, ConnectionResetError):
    _number = _errno.ECONNRESET


class UnreachableError(ServiceError, ConnectionError):
    """No daemon is set up, or it did not answer."""

    sent = True
    """Whether the request may have taken effect."""


class SandboxFailedError(ServiceError):
    """The VM ended. `resume` boots the sandbox on its files, and a rollback works too."""


class GuestCrashedError(SandboxFailedError, WorkloadError):
    """What ran in the sandbox ended its VM, by a kernel panic or a reboot."""


class GuestUnresponsiveError(ServiceError):
    pass


class HostFullError(ServiceError):
    pass


class IncompatibleError(ServiceError):
    """The snapshot's memory needs another engine, CPU kind or runtime build."""


class ProcessNotSavedError(ServiceError):
    """The container engine can't save a process, which the message names. The sandbox runs on."""


class DamagedError(ServiceError):
    pass


class ProtocolError(ServiceError):
    """The daemon's answer breaks the protocol."""
