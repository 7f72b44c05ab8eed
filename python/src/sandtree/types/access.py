"""Who may call."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto


class Role(StrEnum):
    UNSPECIFIED = auto()
    VIEWER = auto()
    """Reads what its tenant has, and wakes no sandbox."""
    USER = auto()
    """Works in its tenant."""
    ADMIN = auto()
    """Operates the daemon, and may act in any tenant."""


@dataclass(frozen=True, kw_only=True)
class Token:
    id: str
    """For `revoke_token`. It is no secret."""
    tenant: str
    role: Role
    sandbox_id: str
    """If set, the token works on this sandbox alone, and ends with it."""
    description: str
    creator: str
    create_time: datetime
    expire_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class NewToken(Token):
    secret: str = field(repr=False)
    """What to pass as a client's `token`. The daemon keeps only its hash."""


@dataclass(frozen=True, kw_only=True)
class Caller:
    tenant: str
    """The one that the client acts in."""
    role: Role
    subject: str
    """As the audit log names it."""
    sandbox_id: str
    expire_time: datetime | None
    tenant_generation: int
    """Tells the tenant from deleted ones of the same name: 0 for the first, and higher for each later one."""


@dataclass(frozen=True, kw_only=True)
class Quota:
    """In a `Tenant`, None is no limit."""

    sandboxes: int | None = None
    """Paused ones included."""
    memory_mib: int | None = None
    """Of its running sandboxes."""
    stored_mib: int | None = None
    requests_per_second: int | None = None
    network: str | None = None
    """The most that any of its sandboxes can reach: "none", "open", or rules with commas between them."""
    model_tokens_per_day: int | None = None
    """What its jobs spend on the operator's models."""


@dataclass(frozen=True, kw_only=True)
class Tenant:
    name: str
    create_time: datetime
    quota: Quota
