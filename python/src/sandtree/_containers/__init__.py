"""For the harnesses, whose tasks are written for Docker: one container, as a sandbox.

`compose` gets a description from a file, `launch` builds and starts it, and `faults` watches it.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

Argv = tuple[str, ...]
Rules = Literal["none", "open"] | tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a template is made from, as in `Client.build_template`. Containers with equal recipes share one."""

    image: str | None = None
    dockerfile: str | None = None
    context: str | None = None
    target: str | None = None
    args: tuple[tuple[str, str], ...] = ()
    no_cache: bool = False
    network: Rules = "open"
    """Of the Dockerfile's steps. Under Docker they have the internet, whatever the container has."""
    cpus: float | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    user: str | None = None
    cwd: str | None = None

    def overridden(
        self, *, cpus: float | None, memory_mib: int | None, disk_mib: int | None, network: Rules | None
    ) -> Self:
        """A harness's own settings go over a Compose file's, which has no say in the disk."""
        return replace(
            self,
            cpus=cpus or self.cpus,
            memory_mib=memory_mib or self.memory_mib,
            disk_mib=disk_mib,
            network=self.network if network is None else network,
        )


@dataclass(frozen=True, kw_only=True)
class Health:
    """The defaults are Docker's."""

    argv: Argv | None = None
    """None is the image's check, and an empty one is no check."""
    timeout: float = 30
    """Of one check."""
    total_timeout: float = 180
    """Of them all."""


@dataclass(frozen=True, kw_only=True)
class Container:
    recipe: Recipe
    entrypoint: Argv | None = None
    """None is the image's. Any other also drops the image's command."""
    command: Argv | None = None
    health: Health = Health()
    env: dict[str, str] = field(default_factory=dict)
    network: Rules = "none"
    processes: int = 0
