"""A sandbox provider for Inspect: `Task(sandbox="sandtree")`. It needs the extra `inspect`."""

import logging
import os
import shlex
import uuid
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from sandtree import AsyncClient, AsyncSandbox, Limits, OutputStream, errors
from sandtree._async.runtime import finish
from sandtree._containers import Container, Recipe, launch
from sandtree._containers.faults import Monitor
from sandtree._data import Capture
from sandtree._inspect_config import SandtreeConfig, container_of, settings_of, varies_by_sample

__all__ = ["SandtreeConfig", "SandtreeEnvironment"]

_ANY_RUN = {"framework": "inspect"}
_RUN = uuid.uuid4().hex
# Those whose lifetimes are being renewed. Inspect skips a sample's clean-up when it is told to keep sandboxes.
_held: set["SandtreeEnvironment"] = set()
# So that the samples of a run get the same image, and do not each send its context.
_built: dict[tuple[Recipe, bool], launch.Built] = {}


def _this_run() -> dict[str, str]:
    # The process id tells apart workers that were forked after the import.
    return {**_ANY_RUN, "inspect.run": f"{_RUN}-{os.getpid()}"}


@sandboxenv(name="sandtree")
class SandtreeEnvironment(SandboxEnvironment):
    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox, monitor: Monitor | None = None) -> None:
        super().__init__()
        self._client = client
        self._monitor = monitor or Monitor(sandbox)
        self.sandbox = sandbox
        """For solvers and scorers that snapshot, roll back or fork."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandtreeConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Fails once, before any sample does, if there is no daemon, or nothing to start from, or the build fails."""
        settings = settings_of(config)
        async with AsyncClient() as client:
            if await varies_by_sample(client, settings):
                return
            if container := await container_of(client, config, {}):
                await _build(client, container, again=True)
            elif settings.snapshot:
                await client.snapshot(settings.snapshot)
            else:
                await client.template(settings.template or "base")

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        labels = {**_this_run(), "inspect.task": task_name[:200]}
        async with AsyncExitStack() as undo:
            client = AsyncClient()
            undo.push_async_callback(finish, client.close)
            container = await container_of(client, config, metadata)
            sandbox = await undo.enter_async_context(await _create(client, settings_of(config), container, labels))
            monitor = await Monitor.begin(sandbox)
            if container:
                await launch.start(sandbox, container, await _build(client, container), monitor)
            undo.pop_all()
        environment = cls(client, sandbox, monitor)
        _held.add(environment)
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        all_ours = [environment.as_type(SandtreeEnvironment) for environment in environments.values()]

        async def destroy() -> None:
            for ours in all_ours:
                _held.discard(ours)
                async with ours._client:
                    await ours.sandbox.__aexit__(None, None, None)

        try:
            for ours in () if interrupted else all_ours:
                await ours._monitor.check_at_end()
        finally:
            await finish(destroy)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        _built.clear()
        while _held:
            ours = _held.pop()
            ours._client._connection.leases.end(ours.sandbox.id)
            await ours._client.close()
        async with AsyncClient() as client:
            for left in await client.sandboxes(labels=_this_run()):
                if cleanup:
                    await client.sandbox(left.id).destroy(missing_ok=True)
                    continue
                with suppress(errors.NotFoundError):
                    await client.sandbox(left.id).update(lifetime=0)
                    print(f"Kept {left.id}; to destroy it: inspect sandbox cleanup sandtree {left.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Destroys one sandbox that Inspect made, or all of them."""
        async with AsyncClient() as client:
            chosen = [left.id for left in await client.sandboxes(labels=_ANY_RUN) if id in (None, left.id)]
            if id is not None and not chosen:
                raise errors.NotFoundError(f"Inspect has made no sandbox {id}")
            for one in chosen:
                await client.sandbox(one).destroy(missing_ok=True)
                print(f"Destroyed {one}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        # Inspect's limit can be more than a result holds.
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        captures = {stream: Capture((limit + 1) // 2) for stream in (OutputStream.STDOUT, OutputStream.STDERR)}
        with _inspect_errors(cmd[0] if cmd else ""):
            try:
                result = await self.sandbox.run(
                    cmd,
                    stdin=input,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout or 0,
                    on_output=lambda output: captures[output.stream].push(output.dropped_bytes, output.data),
                )
            except errors.ProgramNotFoundError as error:
                return ExecResult(False, 127, "", f"{error}\n")
            except (errors.BadWorkingFolderError, errors.GuestExhaustedError, errors.InvalidArgumentError) as error:
                # A model can cause these, so it gets to read them, and the sample goes on.
                return ExecResult(False, 126, "", f"{error}\n")
        await self._monitor.check()
        stdout, stderr = (capture.data.decode(errors="replace") for capture in captures.values())
        if result.timed_out:
            raise SandboxTimeoutError(f"the command timed out after {timeout} s", stdout + stderr, reason="command")
        if any(capture.dropped for capture in captures.values()):
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        return ExecResult(result.ok, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspect_errors(file):
            await self.sandbox.files.as_user(user).write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        # Before the read: a scorer would take a file that is missing for the model's failure.
        await self._monitor.check()
        with _inspect_errors(file):
            data = await self.sandbox.files.as_user(user).read(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["sandtree", "exec", "-it", self.sandbox.id, *([f"--user={user}"] if user else []), "--"]
        argv += ["sh", "-c", "[ -x /bin/bash ] && exec /bin/bash -l; exec sh -l"]
        return SandboxConnection(type="sandtree", command=shlex.join(argv))


async def _build(client: AsyncClient, container: Container, *, again: bool = False) -> launch.Built:
    key = container.recipe, launch.names_a_program(container)
    if again or key not in _built:
        _built[key] = await launch.build(client, container, logging.getLogger(__name__))
    return _built[key]


async def _create(
    client: AsyncClient, settings: SandtreeConfig, container: Container | None, labels: dict[str, str]
) -> AsyncSandbox:
    create = partial(
        client.create,
        secrets=settings.secrets,
        max_wait=settings.max_wait,
        lifetime=settings.lifetime,
        after_lifetime="pause_then_delete" if settings.lifetime else None,
        labels=labels,
    )
    if container is None:
        own = settings.model_dump(include={"template", "snapshot", "cpus", "memory_mib", "disk_mib", "network"})
        # Any other template, and a snapshot, has a size that somebody chose for it.
        if settings.snapshot is None and settings.template in (None, "base"):
            size = await launch.size_for(client, settings.memory_mib, settings.disk_mib)
            own.update(memory_mib=size.memory_mib, disk_mib=size.disk_mib)
        return await create(**own, limits=settings.limits)
    limits = settings.limits or (Limits(processes=container.processes) if container.processes else None)
    create = partial(create, env=container.env, network=container.network, limits=limits)
    try:
        return await create((await _build(client, container)).template)
    except errors.NotFoundError as error:
        # The daemon has evicted it since.
        if error.reason != "TEMPLATE_NOT_FOUND":
            raise
    return await create((await _build(client, container, again=True)).template)


@contextmanager
def _inspect_errors(path: str) -> Iterator[None]:
    """Sandtree's own failures stay as they are. After a SandboxUnavailableError, Inspect would score the sample."""
    try:
        yield
    except errors.GuestOSError as error:
        # Inspect shows a model the built-in exception's `strerror` and `filename`.
        plain = isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError) and error.errno
        raise OSError(error.errno, os.strerror(plain) if plain else error.message, path) from error
    except errors.TooLargeError as error:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
    except errors.UserNotFoundError as error:
        raise SandboxUserUnsupportedError(str(error)) from error
