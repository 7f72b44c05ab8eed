"""Builds a container's template, and starts its program in a sandbox.

The program is no start command of the template. That would run once, with no network and none of one sample's
variables, and every sandbox would get the same random choices from it.
"""

import asyncio
import hashlib
import logging
from dataclasses import asdict, dataclass, replace

from sandtree import AsyncClient, AsyncSandbox, BuildProgress, RunResult, Start, errors

from . import Argv, Container

# They only keep a container from ending, which a sandbox has no need of.
TAIL: Argv = ("tail", "-f", "/dev/null")
SLEEP: Argv = ("sh", "-c", "sleep infinity")

_CHECK_AGAIN = 0.25


@dataclass(frozen=True)
class Built:
    template: str
    argv: Argv
    """The image's ENTRYPOINT; then its CMD too, if the container names no program."""
    check: Argv


def names_a_program(container: Container) -> bool:
    return container.entrypoint is not None or container.command is not None


async def build(client: AsyncClient, container: Container, log: logging.Logger) -> Built:
    def tell(news: BuildProgress) -> None:
        if news.step or news.output:
            log.debug("%r", news.step or news.output.decode(errors="replace"))

    # A cached template is not booted until it is used, so this one only tells what the image would run.
    in_place_of_cmd = ["-"] if names_a_program(container) else []
    options = asdict(container.recipe)
    options["args"] = dict(container.recipe.args)
    if container.recipe.dockerfile is None:
        del options["network"]
    whole = await client.build_template(**options, entrypoint=True, start=in_place_of_cmd, on_progress=tell)
    content = repr((whole.image_digests, whole.snapshot, whole.size, whole.defaults))
    name = f"container-{hashlib.sha256(content.encode()).hexdigest()[:32]}"
    await client.put_template(replace(whole, name=name, start=Start()))
    argv = whole.start.argv[: -1 if in_place_of_cmd else None]
    return Built(name, tuple(argv), tuple(whole.start.ready_argv))


async def start(sandbox: AsyncSandbox, container: Container, built: Built) -> None:
    """Answers once the container is healthy, as `docker compose up --wait` does."""
    argv = (built.argv if container.entrypoint is None else container.entrypoint) + (container.command or ())
    program = None if argv in ((), TAIL, SLEEP) else await sandbox.start(argv)
    health = container.health
    check = built.check if health.argv is None else health.argv
    clock = asyncio.get_running_loop().time
    deadline = clock() + health.patience
    while check and not (checked := await sandbox.run(check, timeout=health.timeout)).ok:
        if program and (ended := (await program.info()).result) and ended.exit_code != 0:
            raise errors.WorkloadError(f"the container's command {_ending(await program.collect())}")
        if clock() >= deadline:
            late = f"the container was not healthy within {health.patience:g} s"
            raise errors.WorkloadError(f"{late}; its last check {_ending(checked)}")
        await asyncio.sleep(_CHECK_AGAIN)


def _ending(result: RunResult) -> str:
    how = "timed out" if result.timed_out else f"ended with exit code {result.exit_code}"
    return f"{how}, after {(result.stdout + result.stderr).strip()[-500:]!r}"
