"""A sandbox provider for Inspect: `Task(sandbox="sandtree")`. It needs the extra `inspect`."""

import os
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from sandtree import AsyncClient, AsyncSandbox, Limits, OutputStream, errors
from sandtree._async.runtime import finish
from sandtree._data import Capture
from sandtree._leases import BLOCK_LIFETIME

__all__ = ["SandtreeConfig", "SandtreeEnvironment"]

_ANY_RUN = {"framework": "inspect"}
_RUN = uuid.uuid4().hex
# Those whose lifetimes are being renewed. Inspect skips a sample's clean-up when it is told to keep sandboxes.
_held: set["SandtreeEnvironment"] = set()


def _this_run() -> dict[str, str]:
    # The process id tells apart workers that were forked after the import.
    return {**_ANY_RUN, "inspect.run": f"{_RUN}-{os.getpid()}"}


class SandtreeConfig(BaseModel, frozen=True, extra="forbid"):
    """What each sample's sandbox is made from, as in `Client.create`. A plain string is a template's name."""

    template: str | None = None
    snapshot: str | None = None
    cpus: float | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    network: Literal["none", "open"] | tuple[str, ...] = "none"
    secrets: tuple[str, ...] = ()
    limits: Limits | None = None
    max_wait: float | None = None
    lifetime: float = BLOCK_LIFETIME
    """How long a sandbox outlasts an evaluation that crashes. It is renewed while the sample runs; 0 is for ever."""


@sandboxenv(name="sandtree")
class SandtreeEnvironment(SandboxEnvironment):
    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self._client = client
        self.sandbox = sandbox
        """For solvers and scorers that snapshot, roll back or fork."""

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandtreeConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Fails once, before any sample does, if there is no daemon or nothing to start from."""
        settings = _settings(config)
        async with AsyncClient() as client:
            if settings.snapshot:
                await client.snapshot(settings.snapshot)
            else:
                await client.template(settings.template or "base")

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        labels = {**_this_run(), "inspect.task": task_name[:200]}
        client = AsyncClient()
        try:
            sandbox = await client.create(**dict(_settings(config)), labels=labels)
            environment = cls(client, await sandbox.__aenter__())
        except BaseException:
            await finish(client.close)
            raise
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
        async def destroy() -> None:
            for environment in environments.values():
                ours = environment.as_type(SandtreeEnvironment)
                _held.discard(ours)
                async with ours._client:
                    await ours.sandbox.__aexit__(None, None, None)

        await finish(destroy)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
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
        with _inspect_errors(file):
            data = await self.sandbox.files.as_user(user).read(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["sandtree", "exec", "-it", self.sandbox.id, *([f"--user={user}"] if user else []), "--", "bash", "-l"]
        return SandboxConnection(type="sandtree", command=shlex.join(argv))


def _settings(config: SandboxEnvironmentConfigType | None) -> SandtreeConfig:
    if config is None or isinstance(config, str):
        return SandtreeConfig(template=config)
    if not isinstance(config, SandtreeConfig):
        raise errors.InvalidArgumentError(f"give a template's name or a SandtreeConfig, not {type(config).__name__}")
    return config


@contextmanager
def _inspect_errors(path: str) -> Iterator[None]:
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
    except (errors.ServiceError, errors.NotFoundError) as error:
        raise SandboxUnavailableError(str(error)) from error
