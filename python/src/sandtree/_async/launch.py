"""Starting a command: choosing its shell, feeding its input, and ending it if its caller is interrupted."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar

from sandtree import _proto as pb
from sandtree._data import CHUNK_BYTES, Whole, chunks
from sandtree._proto import rpc
from sandtree.errors import (
    CommandTimeoutError,
    EpochEndedError,
    InputClosedError,
    ProgramNotFoundError,
    ProtocolError,
    SandtreeError,
    UnreachableError,
)
from sandtree.types import Output, RunResult

from . import runtime
from .command import AsyncCommand
from .connection import Connection

T = TypeVar("T")

SHELLS = ("/bin/bash", "bash", "/bin/sh")


async def with_argv(
    command: str | Sequence[str], request: pb.StartCommandRequest, launch: Callable[[], Awaitable[T]]
) -> T:
    """Fills in the request's program and launches it. A string gets the first shell that the sandbox has."""
    if not isinstance(command, str):
        request.spec.argv[:] = command
        return await launch()
    for shell in SHELLS[:-1]:
        request.spec.argv[:] = [shell, "-c", command]
        with suppress(ProgramNotFoundError):
            return await launch()
        # Another program is another request, but a repeat of the whole call must arrive at the same id.
        request.request_id = hashlib.sha256(request.request_id.encode()).hexdigest()
    request.spec.argv[:] = [SHELLS[-1], "-c", command]
    return await launch()


async def start(connection: Connection, request: pb.StartCommandRequest) -> AsyncCommand:
    async def undo(response: pb.StartCommandResponse) -> None:
        await AsyncCommand(connection, response.command.ref).kill()

    response = await connection.create(rpc.START_COMMAND, request, undo)
    return AsyncCommand(connection, response.command.ref)


class Run:
    """One command, from its start to its result."""

    def __init__(
        self,
        connection: Connection,
        request: pb.StartCommandRequest,
        stdin: runtime.Source,
        on_output: Callable[[Output], object] | None,
    ) -> None:
        self._connection = connection
        self._request = request
        self._stdin = stdin
        self._on_output = on_output
        self._calls = AsyncExitStack()
        self._input_failure: Exception | None = None
        # Input that fits goes with the request, which saves two round trips.
        small = list(chunks(stdin)) if isinstance(stdin, Whole) and len(stdin) <= CHUNK_BYTES else None
        if small is not None and len(small) <= 1:
            request.stdin = b"".join(small)
        else:
            request.spec.open_stdin = True

    async def complete(self, command: str | Sequence[str]) -> RunResult:
        async with self._calls:
            handle = None
            try:
                handle, messages = await with_argv(command, self._request, lambda: self._connection.repeat(self._open))
                if self._request.spec.open_stdin:
                    await self._calls.enter_async_context(runtime.beside(partial(self._feed, handle)))
                result = await handle._collect(messages, self._on_output)
            except BaseException as error:
                never_started = handle is None and isinstance(error, Exception)
                if not (never_started or isinstance(error, UnreachableError | EpochEndedError)):
                    await self._abandon(handle)
                raise
        if self._input_failure is not None:
            raise self._input_failure
        if result.timed_out and not self._request.spec.HasField("timeout"):
            late = CommandTimeoutError(
                f"the command was killed after {result.duration:.0f} s, at the sandbox's default time-out;"
                " give it a `timeout`, or 0 for none"
            )
            late.result = result
            raise late
        return result

    async def _open(self) -> tuple[AsyncCommand, AsyncIterator[pb.RunCommandResponse]]:
        given = self._request
        request = pb.RunCommandRequest(
            request_id=given.request_id,
            sandbox_id=given.sandbox_id,
            spec=given.spec,
            stdin=given.stdin,
            lossless=self._on_output is not None,
        )
        messages = await self._calls.enter_async_context(self._connection.transport.stream(rpc.RUN_COMMAND, request))
        first = await anext(messages, None)
        if first is None or not first.HasField("started"):
            raise ProtocolError("the daemon didn't say that the command had started")
        return AsyncCommand(self._connection, first.started.ref, len(given.stdin)), messages

    async def _feed(self, handle: AsyncCommand) -> None:
        try:
            await handle.write(self._stdin)
            await handle.close_input()
        except InputClosedError:
            pass
        except Exception as failure:
            # Closing the input would pass a part off as the whole.
            self._input_failure = failure
            await self._end(handle)

    async def _abandon(self, handle: AsyncCommand | None) -> None:
        # Hang up first: a command doesn't end while a lossless reader has yet to take its output.
        await self._calls.aclose()
        await runtime.finish(lambda: self._end(handle))

    async def _end(self, handle: AsyncCommand | None) -> None:
        with suppress(SandtreeError):
            # Interrupted before the answer, only a repeat of the request can tell which command it started.
            await (handle or await start(self._connection, self._request)).kill()
