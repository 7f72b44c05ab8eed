"""What an Inspect task can give as its sandbox's configuration, and what that comes to."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile
from pydantic import BaseModel, model_validator

from sandtree import AsyncClient, Limits
from sandtree._containers import Container, Recipe, Rules, compose
from sandtree._containers.launch import TAIL
from sandtree._data import read_document
from sandtree._leases import BLOCK_LIFETIME
from sandtree.errors import InvalidArgumentError

_METADATA = "SAMPLE_METADATA_"


class SandtreeConfig(BaseModel, frozen=True, extra="forbid"):
    """What each sample's sandbox is made from, as in `Client.create`. What is set here goes over a Compose file."""

    template: str | None = None
    snapshot: str | None = None
    image: str | None = None
    dockerfile: str | None = None
    compose: str | None = None
    """The path of a Compose file with one service."""
    cpus: float | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    network: Rules | None = None
    """By default, it is what a Compose file says, or else "none"."""
    build_network: Rules | None = None
    """What a Dockerfile's steps can reach: "open" by default, as under Docker."""
    secrets: tuple[str, ...] = ()
    limits: Limits | None = None
    max_wait: float | None = 3600
    """How long a sample waits for room on a full host."""
    lifetime: float = BLOCK_LIFETIME
    """How long a sandbox runs on if the evaluation stops; 0 is for ever. It is then paused, and deleted a day later."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = ("template", "snapshot", "image", "dockerfile", "compose")
        if len(given := [name for name in sources if getattr(self, name) is not None]) > 1:
            raise ValueError(f"give only one of {', '.join(given)}")
        return self


def settings_of(config: SandboxEnvironmentConfigType | None) -> SandtreeConfig:
    if isinstance(config, SandtreeConfig):
        return config
    if config is None or isinstance(config, ComposeConfig):
        return SandtreeConfig()
    if not isinstance(config, str):
        raise InvalidArgumentError(f"give a string, a SandtreeConfig or a ComposeConfig, not {type(config).__name__}")
    if config.lower().endswith((".yaml", ".yml")):
        return SandtreeConfig(compose=config)
    if is_dockerfile(config) or config.endswith((".dockerfile", "Containerfile")):
        return SandtreeConfig(dockerfile=config)
    # Inspect makes a path of a template's name too, if the task's folder has something of that name.
    if os.sep in config:
        raise InvalidArgumentError(
            f"{config} is not named like a Dockerfile or a Compose file; "
            "give a SandtreeConfig with its `template`, `image`, `dockerfile` or `compose`"
        )
    return SandtreeConfig(template=config)


async def varies_by_sample(client: AsyncClient, settings: SandtreeConfig) -> bool:
    if settings.compose is None:
        return False
    await compose.service_name(client, settings.compose)
    return _METADATA in compose.decode(read_document(settings.compose))


async def container_of(
    client: AsyncClient, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]
) -> Container | None:
    """None for a template or a snapshot."""
    settings = settings_of(config)
    if isinstance(config, ComposeConfig):
        container = await compose.parse(client, config.model_dump(by_alias=True, exclude_unset=True), os.getcwd())
    elif settings.compose is not None:
        variables = {_METADATA + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()}
        container = await compose.read(client, settings.compose, variables)
    elif settings.dockerfile is not None:
        container = Container(recipe=Recipe(dockerfile=os.path.abspath(settings.dockerfile)), command=TAIL)
    elif settings.image is not None:
        container = Container(recipe=Recipe(image=settings.image), command=TAIL)
    else:
        return None
    recipe = container.recipe.overridden(
        cpus=settings.cpus, memory_mib=settings.memory_mib, disk_mib=settings.disk_mib, network=settings.build_network
    )
    return replace(
        container, recipe=recipe, network=container.network if settings.network is None else settings.network
    )
