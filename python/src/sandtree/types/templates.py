"""Images, templates and their builds."""

from dataclasses import dataclass, field
from datetime import datetime

from .sandboxes import Defaults, Size


@dataclass(frozen=True, kw_only=True)
class Image:
    digest: str
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Start:
    """What is running in each new sandbox. Both commands get the template's defaults, and have no network."""

    argv: list[str] = field(default_factory=list)
    ready_argv: list[str] = field(default_factory=list)
    """Runs again and again until it succeeds. Then the template's snapshot is taken."""
    ready_timeout: float = 0
    """Zero is a minute."""


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    image_digests: list[str] = field(default_factory=list)
    """The parts of its image, the lowest first."""
    snapshot: str = ""
    """In place of an image: the snapshot that it starts from."""
    description: str = ""
    size: Size = field(default_factory=Size)
    defaults: Defaults = field(default_factory=Defaults)
    warm_script: str = ""
    """Runs as root before the template's snapshot is taken."""
    start: Start = field(default_factory=Start)
    create_time: datetime | None = None
    shared: bool = False
    """Every tenant can use it. Only an admin can put or delete a shared template."""
    tenant: str = ""
    """Its owner, which the daemon sets."""
    warm_pool: int = 0
    """How many sandboxes of its size are kept ready. Only an admin can change this."""
    cached: bool = False
    """It is booted at its first use, and removed when it is the longest unused of a cache that is over its budget."""


@dataclass(frozen=True, kw_only=True)
class BuildProgress:
    """Images and guests chose some of this text: escape it for a terminal or a page."""

    step: str
    """Unless it is empty, a step begins, which ends the one before it."""
    output: bytes
    """What the step printed."""
    done_bytes: int
    """How far a transfer has come, if there are `total_bytes`."""
    total_bytes: int
    detail: str
    """What the step is doing now, in a line that takes the place of the last."""
