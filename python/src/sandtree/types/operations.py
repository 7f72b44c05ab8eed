"""The daemon, what has happened on it, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto

from .sandboxes import SandboxState, Size


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What runs a daemon's sandboxes, and the ways in which that can differ."""

    backend: str
    """Either "firecracker" or "container"."""
    version: str
    shares_kernel: bool
    """Sandboxes run on the host's kernel. Root in one can't mount, make namespaces or change the network."""
    saves_every_process: bool
    """Otherwise a snapshot can raise ProcessNotSavedError, and can be asked to hold only files."""
    limits_buffered_writes: bool
    """Otherwise the limit on a disk's bandwidth covers only reads and direct writes."""


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    version: str
    emulated: bool
    """Whether it runs in an emulated host, which is slow and no security boundary."""
    firecracker_version: str
    free_bytes: int
    """The free space of the store's file system."""
    reserve_bytes: int
    """With less than this free, snapshots and new sandboxes are refused."""
    default_size: Size
    """What a template gets if it names no size."""
    capabilities: Capabilities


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
class TenantDiskUsage:
    tenant: str
    memory_bytes: int
    """Of its snapshots, as `disk_bytes` is."""
    disk_bytes: int
    image_bytes: int
    live_disk_bytes: int
    """What its sandboxes have written since their last snapshots."""
    output_bytes: int
    """Its commands' records and output."""


@dataclass(frozen=True, kw_only=True)
class DiskUsage:
    """The store's file system. The rest adds up to `total_bytes`, and a block that files share counts once."""

    total_bytes: int
    free_bytes: int
    tenants: list[TenantDiskUsage]
    runtime_bytes: int
    """Kernels and Firecracker."""
    cache_bytes: int
    catalog_bytes: int
    other_bytes: int
    """The audit log, consoles, the file system's own structures, and whatever else is on it."""


class AuditKind(StrEnum):
    UNSPECIFIED = auto()
    CALL = auto()
    COMMAND = auto()
    TRANSFER = auto()
    CONNECTION = auto()
    GAP = auto()
    """`left_out` entries are missing here. No filter on kind, outcome or subject hides a gap."""


class AuditOutcome(StrEnum):
    UNSPECIFIED = auto()
    OK = auto()
    REFUSED = auto()
    FAILED = auto()
    ABANDONED = auto()
    """The client went away, or the daemon stopped. The work may have been done."""


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """Users and guests chose some of this text: escape it for a terminal or a page."""

    time: datetime
    kind: AuditKind
    tenant: str
    subject: str
    peer: str
    sandbox_id: str
    action: str
    target: str
    detail: str
    outcome: AuditOutcome
    result: str
    duration: float
    sent_bytes: int
    received_bytes: int
    left_out: int


@dataclass(frozen=True, kw_only=True)
class AuditLog:
    """Iterating over it gives its entries."""

    entries: list[AuditEntry]
    pushed_out_entries: int
    """How many of the tenant's entries were removed before their time, to keep the log within its size."""
    pushed_out_time: datetime | None
    """The time of the newest of those."""

    def __iter__(self) -> Iterator[AuditEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class EventKind(StrEnum):
    UNSPECIFIED = auto()
    SANDBOX_CREATED = auto()
    SANDBOX_PAUSED = auto()
    SANDBOX_RESUMED = auto()
    SANDBOX_ROLLED_BACK = auto()
    SANDBOX_FAILED = auto()
    SANDBOX_DELETED = auto()
    SANDBOX_STALLED = auto()
    SNAPSHOT_CREATED = auto()
    SNAPSHOT_DELETED = auto()
    COMMAND_STARTED = auto()
    COMMAND_ENDED = auto()
    POLICY_CHANGED = auto()
    CONNECTION_REFUSED = auto()
    MISSED = auto()
    """Events were lost here, as the reader fell far behind or the daemon restarted: list what you follow again."""


@dataclass(frozen=True, kw_only=True)
class Event:
    """Users and guests chose some of this text: escape it for a terminal or a page."""

    time: datetime
    kind: EventKind
    tenant: str
    sandbox_id: str
    labels: dict[str, str] = field(hash=False)
    target: str
    detail: str
    cursor: str
    """For `events(cursor=)`, which then skips no later event, but may repeat this one and some before it."""


@dataclass(frozen=True, kw_only=True)
class SandboxStats:
    time: datetime
    """When this was read. Two readings give a rate."""
    sandbox_id: str
    tenant: str
    state: SandboxState
    template: str
    cpus: float
    memory_limit_bytes: int
    disk_limit_bytes: int
    cpu_time: float
    """Of its present VM, so it starts again at a rollback or a resume."""
    memory_bytes: int
    disk_bytes: int
    sent_bytes: int
    """To the outside, since the daemon started."""
    received_bytes: int


@dataclass(frozen=True, kw_only=True)
class Holding:
    used: int
    quota: int | None


@dataclass(frozen=True, kw_only=True)
class TenantUsage:
    """What a tenant holds now, and its totals, which only grow."""

    tenant: str
    sandboxes: Holding
    memory_bytes: Holding
    stored_bytes: Holding
    reserved_bytes: int
    """The part of `stored_bytes` that is only set aside: the full size of each sandbox's disk."""
    running_seconds: float
    cpu_seconds: float
    memory_gib_seconds: float
    calls: int
    sent_bytes: int
    received_bytes: int
