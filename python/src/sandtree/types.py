"""The plain values that calls take and return. Durations are in seconds, and times are in UTC.

A class that mirrors a message of the protocol has that message's field names, which is all that `_wire` needs.
"""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from functools import cached_property
from posixpath import basename
from typing import Self

from sandtree.errors import CommandFailedError


class SandboxState(StrEnum):
    """In every enum, UNSPECIFIED also stands for a value that is newer than this SDK."""

    UNSPECIFIED = auto()
    RUNNING = auto()
    PAUSED = auto()
    FAILED = auto()
    UNRESPONSIVE = auto()
    STALLED = auto()
    """Held still until the host's disk has room."""


class SnapshotKind(StrEnum):
    UNSPECIFIED = auto()
    REQUESTED = auto()
    TEMPLATE = auto()
    FORK = auto()
    PAUSE = auto()
    BOOT = auto()
    AUTOMATIC = auto()
    TEMPORARY = auto()


class ExpiryAction(StrEnum):
    UNSPECIFIED = auto()
    """DELETE at the end of a lifetime, and PAUSE after an idle time."""
    PAUSE = auto()
    DELETE = auto()


class CheckpointMode(StrEnum):
    UNSPECIFIED = auto()
    """No checkpoints."""
    BEFORE_COMMAND = auto()
    AFTER_SUCCESS = auto()


class ChangeKind(StrEnum):
    """A process that is ADDED has started, and one that is REMOVED has ended."""

    UNSPECIFIED = auto()
    ADDED = auto()
    CHANGED = auto()
    REMOVED = auto()


class NetworkMode(StrEnum):
    UNSPECIFIED = auto()
    NONE = auto()


class EndReason(StrEnum):
    UNSPECIFIED = auto()
    EXITED = auto()
    TIMED_OUT = auto()
    KILLED = auto()
    OUT_OF_MEMORY = auto()


class OutputStream(StrEnum):
    UNSPECIFIED = auto()
    STDOUT = auto()
    STDERR = auto()


class FileKind(StrEnum):
    UNSPECIFIED = auto()
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    OTHER = auto()


class FileEventKind(StrEnum):
    UNSPECIFIED = auto()
    CREATED = auto()
    MODIFIED = auto()
    REMOVED = auto()
    OVERFLOW = auto()
    """Events were lost: look at the whole folder again."""


@dataclass(frozen=True, kw_only=True)
class Size:
    """In a template that is being put, a zero takes the daemon's default."""

    cpus: float = 0
    memory_mib: int = 0
    disk_mib: int = 0


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What commands and file calls use where they name nothing themselves."""

    user: str = ""
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    timeout: float = 0


@dataclass(frozen=True, kw_only=True)
class NetworkPolicy:
    mode: NetworkMode = NetworkMode.NONE


@dataclass(frozen=True, kw_only=True)
class Lifecycle:
    """When a sandbox goes by itself. Zero is never."""

    lifetime: float = 0
    after_lifetime: ExpiryAction = ExpiryAction.UNSPECIFIED
    idle_time: float = 0
    after_idle_time: ExpiryAction = ExpiryAction.UNSPECIFIED
    no_wake: bool = False


@dataclass(frozen=True)
class CheckpointPolicy:
    """Automatic snapshots. The default is none."""

    mode: CheckpointMode = CheckpointMode.UNSPECIFIED
    keep: int = 0
    """How many of the latest stay. 0 means 10, and the most is 1,000."""


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    id: str
    state: SandboxState
    failure: str
    template: str
    size: Size
    defaults: Defaults
    labels: dict[str, str]
    network: NetworkPolicy
    epoch: int
    """Starts at 1; each rollback adds 1."""
    snapshot_id: str
    """The snapshot that it last took or was restored from."""
    create_time: datetime
    lifecycle: Lifecycle
    expire_time: datetime | None
    checkpoints: CheckpointPolicy
    tree_id: str
    nearest_snapshot_id: str
    """The nearest snapshot at or above `snapshot_id` that is not deleted, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    id: str
    name: str
    parent_id: str
    kind: SnapshotKind
    sandbox_id: str
    template: str
    size: Size
    labels: dict[str, str] = field(hash=False)
    memory_bytes: int
    """With `disk_bytes`, what this snapshot added to the store."""
    disk_bytes: int
    create_time: datetime
    expire_time: datetime | None
    tree_id: str
    commands: list[str] = field(hash=False)
    """The last 64 of the `command_count` that were started since the parent."""
    command_count: int
    git_commit: str
    cold_only_reason: str
    """Why this daemon can't restore the memory; empty if it can."""


@dataclass(frozen=True, kw_only=True)
class Damage:
    """With no snapshot, template or file, it is the catalog's."""

    snapshot_id: str
    template: str
    file_digest: str
    name: str
    problem: str


@dataclass(frozen=True, kw_only=True)
class StoreCheck:
    checked_snapshots: int
    checked_files: int
    damage: list[Damage]


@dataclass(frozen=True, kw_only=True)
class SnapshotVerification:
    snapshot: Snapshot
    compared_pages: int
    zeroed_pages: int
    differing_pages: int
    differing_bytes: int


@dataclass(frozen=True, kw_only=True)
class Image:
    digest: str
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    image_digest: str
    description: str = ""
    size: Size = field(default_factory=Size)
    defaults: Defaults = field(default_factory=Defaults)
    warm_script: str = ""
    """Runs as root before the template's snapshot is taken."""
    create_time: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    version: str
    emulated: bool
    """Whether it runs in an emulated host, which is slow and no security boundary."""
    firecracker_version: str


@dataclass(frozen=True)
class TerminalSize:
    rows: int = 24
    columns: int = 80


@dataclass(frozen=True, kw_only=True)
class CommandRef:
    sandbox_id: str
    epoch: int
    command_id: str


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: str
    timeout: float
    background: bool
    open_stdin: bool
    terminal: TerminalSize | None
    service: str


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    reason: EndReason
    exit_code: int
    """As a shell reports it: the exit status, or 128 plus the signal."""
    signal: int
    duration: float
    cpu_time: float
    peak_memory_bytes: int

    @property
    def ok(self) -> bool:
        return self.reason is EndReason.EXITED and self.exit_code == 0

    @property
    def timed_out(self) -> bool:
        return self.reason is EndReason.TIMED_OUT

    @property
    def out_of_memory(self) -> bool:
        return self.reason is EndReason.OUT_OF_MEMORY


@dataclass(frozen=True, kw_only=True)
class RunResult(CommandResult):
    """A result with its output: of each stream, all of it, or its first 8 MiB and its last 8 MiB."""

    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_dropped: int
    """How many bytes are missing from the middle."""
    stderr_dropped: int
    stdout_dropped_at: int | None
    """Where in `stdout_bytes` they are missing, if any are."""
    stderr_dropped_at: int | None

    @cached_property
    def stdout(self) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Self:
        """Raises `CommandFailedError` unless the command exited with 0."""
        if self.ok:
            return self
        how = f"exit code {self.exit_code}" if self.reason is EndReason.EXITED else self.reason.replace("_", " ")
        said = (self.stderr or self.stdout).strip()[-1000:]
        error = CommandFailedError(f"the command failed ({how})" + (f": {said!r}" if said else ""))
        error.result = self
        raise error


@dataclass(frozen=True, kw_only=True)
class CommandInfo:
    ref: CommandRef
    spec: CommandSpec
    pid: int
    start_time: datetime
    result: CommandResult | None
    """None while it runs."""
    stdout_bytes: int
    """How much it has printed, dropped bytes included."""
    stderr_bytes: int
    stdin_bytes: int
    restarts: int


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of one stream. It can end in the middle of a line or of a character."""

    stream: OutputStream
    offset: int
    data: bytes
    dropped_bytes: int
    """How many bytes just before `offset` this reader will never get."""


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    path: str
    kind: FileKind
    size: int
    mode: int
    uid: int
    gid: int
    owner: str
    group: str
    modify_time: datetime
    link_target: str

    @property
    def name(self) -> str:
        return basename(self.path)


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    kind: FileEventKind
    path: str
    """Relative to the watched folder."""
    is_folder: bool


@dataclass(frozen=True, kw_only=True)
class FileChange:
    kind: ChangeKind
    file: FileInfo
    """As it is afterwards, or as it was if it is removed."""

    def __str__(self) -> str:
        slash = "/" if self.file.kind is FileKind.FOLDER and self.file.path != "/" else ""
        return f"{self.kind:7}  {_printable(self.file.path)}{slash}"


@dataclass(frozen=True, kw_only=True)
class ProcessChange:
    kind: ChangeKind
    pid: int
    argv: list[str]

    def __str__(self) -> str:
        verb = {ChangeKind.ADDED: "started", ChangeKind.REMOVED: "ended"}.get(self.kind, self.kind)
        line = " ".join(self.argv)
        return f"{verb:7}  {self.pid} {_printable(line[:200])}{'…' if len(line) > 200 else ''}"


@dataclass(frozen=True, kw_only=True)
class Diff:
    """What differs between two snapshots. It prints as a line per change, and is false if there is none."""

    files: list[FileChange]
    processes: list[ProcessChange]

    def __bool__(self) -> bool:
        return bool(self.files or self.processes)

    def __str__(self) -> str:
        return "\n".join(str(change) for change in (*self.files, *self.processes)) or "no changes"


def _printable(text: str) -> str:
    """A guest chose it, so it must neither add a line nor drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
