"""Sandboxes and snapshots."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto

from .network import NetworkPolicy, SideEffects


class SandboxState(StrEnum):
    """In every enum, UNSPECIFIED also stands for a value that is newer than this SDK."""

    UNSPECIFIED = auto()
    RUNNING = auto()
    PAUSED = auto()
    FAILED = auto()
    UNRESPONSIVE = auto()
    STALLED = auto()
    """Held still until the host's disk has room."""


class CrashCause(StrEnum):
    UNSPECIFIED = auto()
    GUEST = auto()
    """What ran in the sandbox."""
    HOST = auto()
    """The host or Sandtree, or it can't be told."""


@dataclass(frozen=True, kw_only=True)
class Crash:
    cause: CrashCause
    detail: str
    files_kept: bool
    """If not, a resume goes back to the last snapshot."""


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
    PAUSE_THEN_DELETE = auto()
    """It is paused, and deleted if it then goes a day without a renewal (for a lifetime) or a use."""


class CheckpointMode(StrEnum):
    UNSPECIFIED = auto()
    """No checkpoints."""
    BEFORE_COMMAND = auto()
    AFTER_SUCCESS = auto()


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
class Limits:
    """What a sandbox may use besides its size. Zero is no limit."""

    processes: int = 0
    """Processes and threads of all its commands together."""
    disk_bytes_per_second: int = 0
    network_bytes_per_second: int = 0
    """In each direction."""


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
    limits: Limits
    tenant: str
    crash: Crash | None = None
    """Set while it has failed, and in the result of the `resume` that recovers it."""
    paused_for_memory: bool = False
    """The host paused it for lack of memory. It wakes once there is room, or at its next use."""
    recovery_epoch: int = 0
    """The last epoch that began with a `resume` after a crash, and not with a rollback. 0 if there is none."""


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
class RollbackResult(SandboxInfo):
    """The sandbox after a rollback, with what that could not take back."""

    side_effects: SideEffects
    kept: Snapshot | None
    """The state that it left, if it was told to keep that."""


@dataclass(frozen=True, kw_only=True)
class UndoResult(SandboxInfo):
    side_effects: SideEffects
    undone_commands: list[str]
    """Oldest first."""
    kept: Snapshot | None
    """The state that it left, unless the sandbox had failed. A rollback to it takes the undo back."""


@dataclass(frozen=True, kw_only=True)
class SnapshotVerification:
    snapshot: Snapshot
    compared_pages: int
    zeroed_pages: int
    differing_pages: int
    differing_bytes: int
