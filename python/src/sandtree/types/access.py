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
