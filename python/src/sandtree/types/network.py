"""What leads out of a sandbox, and into it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import Literal


class NetworkMode(StrEnum):
    UNSPECIFIED = auto()
    NONE = auto()
    ALLOW_LIST = auto()
    OPEN = auto()
    """Every public address."""


@dataclass(frozen=True, kw_only=True)
class NetworkPolicy:
    """Where a sandbox may connect. It belongs to the sandbox, so no rollback changes it."""

    mode: NetworkMode = NetworkMode.NONE
    allow: list[str] = field(default_factory=list, hash=False)
    """Rules such as "pypi.org", "*.example.com:443" and "192.0.2.0/24:8000-8100"."""
    secrets: list[str] = field(default_factory=list, hash=False)
    """The names of the secrets that its requests carry."""


Network = Literal["none", "open"] | Sequence[str] | NetworkPolicy
"""What `network=` takes. A list is the rules of an allow-list."""


@dataclass(frozen=True, kw_only=True)
class Secret:
    """No call returns its value."""

    name: str
    hosts: list[str] = field(hash=False)
    header: str
    update_time: datetime


@dataclass(frozen=True, kw_only=True)
class SideEffect:
    host: str
    port: int
    count: int
    """How many connections were opened after the snapshot, or sent data after it."""
    last_time: datetime

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class SideEffects:
    """Where a sandbox sent data after a snapshot, which no rollback takes back. It is false if that is nowhere."""

    connections: list[SideEffect]
    truncated: bool
    """There were more hosts than are kept. The audit log has the rest."""

    def __bool__(self) -> bool:
        return bool(self.connections or self.truncated)

    def __str__(self) -> str:
        return ", ".join([*map(str, self.connections), *(["and more"] if self.truncated else [])]) or "none"


@dataclass(frozen=True, kw_only=True)
class ListeningPort:
    port: int
    address: str
    pid: int
    """A process that holds it, or 0."""
    program: str
    reverse: bool
    """Whether it leads to a client's machine."""


@dataclass(frozen=True, kw_only=True)
class Forward:
    """The address on this machine that leads to a sandbox's port."""

    host: str
    port: int

    @property
    def url(self) -> str:
        """For a server that speaks HTTP. It ends with a slash."""
        return f"http://[{self.host}]:{self.port}/" if ":" in self.host else f"http://{self.host}:{self.port}/"


@dataclass(frozen=True, kw_only=True)
class Preview:
    """Whoever has one of these URLs can reach the port until it expires. Both end with a slash."""

    url: str = field(repr=False)
    """With a host name of its own if the daemon has a domain for that, and otherwise `path_url`."""
    path_url: str = field(repr=False)
    """Under the daemon's own host name. Pages there get no cookies or storage, and their links must be relative."""
    expire_time: datetime
