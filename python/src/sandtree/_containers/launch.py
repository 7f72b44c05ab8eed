"""Builds a container's template, and starts its program in a sandbox.

The program is no start command of the template. That would run once, with no network and none of one sample's
variables, and every sandbox would get the same random choices from it.
"""

import asyncio
import hashlib
import logging
from dataclasses import asdict, dataclass, replace

from sandtree import AsyncClient, AsyncSandbox, BuildProgress, Size, Start, errors

from . import Argv, Container
from .faults import ContainerFailedError, Monitor, ending

# They only keep a container from ending, which a sandbox has no need of.
TAIL: Argv = ("tail", "-f", "/dev/null")
SLEEP: Argv = ("sh", "-c", "sleep infinity")

# For a task that names no size, which under Docker could use all of its host.
_LEAST_MEMORY_MIB = 2048
_LEAST_DISK_MIB = 10_240
_CHECK_AGAIN = 0.25


@dataclass(frozen=True)
class Built:
    template: str
    argv: Argv
    """The image's ENTRYPOINT; then its CMD too, if the container names no program."""
    check: Argv


def names_a_program(container: Container) -> bool:
    return container.entrypoint is not None or container.command is not None


async def size_for(client: AsyncClient, memory_mib: int | None, disk_mib: int | None) -> Size:
    """Fills in what a task leaves out."""
    usual = (await client.daemon()).default_size
    return Size(
        memory_mib=memory_mib or max(usual.memory_mib, _LEAST_MEMORY_MIB),
        disk_mib=disk_mib or max(usual.disk_mib, _LEAST_DISK_MIB),
    )


async def build(client: AsyncClient, container: Container, log: logging.Logger) -> Built:
    def tell(news: BuildProgress) -> None:
        if news.step or news.output:
            log.debug("%r", news.step or news.output.decode(errors="replace"))

    # A cached template is not booted until it is used, so this one only tells what the image would run.
    in_place_of_cmd = ["-"] if names_a_program(container) else []
    size = await size_for(client, container.recipe.memory_mib, container.recipe.disk_mib)
    options = asdict(replace(container.recipe, memory_mib=size.memory_mib, disk_mib=size.disk_mib))
    options["args"] = dict(container.recipe.args)
    if container.recipe.dockerfile is None:
        del options["network"]
    whole = await client.build_template(**options, entrypoint=True, start=in_place_of_cmd, on_progress=tell)
    content = repr((whole.image_digests, whole.snapshot, whole.size, whole.defaults))
    name = f"container-{hashlib.sha256(content.encode()).hexdigest()[:32]}"
    await client.put_template(replace(whole, name=name, start=Start()))
    argv = whole.start.argv[: -1 if in_place_of_cmd else None]
    return Built(name, tuple(argv), tuple(whole.start.ready_argv))


async def start(sandbox: AsyncSandbox, container: Container, built: Built, monitor: Monitor) -> None:
    """Answers once the container is healthy, as `docker compose up --wait` does."""
    argv = (built.argv if container.entrypoint is None else container.entrypoint) + (container.command or ())
    if argv not in ((), TAIL, SLEEP):
        try:
            monitor.command_id = (await sandbox.start(argv)).id
        except errors.WorkloadError as error:
            raise ContainerFailedError(f"the container's command did not start: {error}") from error
    health = container.health
    check = built.check if health.argv is None else health.argv
    clock = asyncio.get_running_loop().time
    deadline = clock() + health.total_timeout
    while check and not (checked := await sandbox.run(check, timeout=health.timeout)).ok:
        await monitor.check()
        if clock() >= deadline:
            late = f"the container was not healthy within {health.total_timeout:g} s"
            raise ContainerFailedError(f"{late}; its last check {ending(checked)}")
        await asyncio.sleep(_CHECK_AGAIN)
    await monitor.check()
