# Generated from _async/launch.py by scripts/python-generate.sh. Do not edit.
"""Starting a command: choosing its shell, feeding its input, and ending it if its caller is interrupted."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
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
from .command import Command
from .connection import Connection

T = TypeVar("T")

SHELLS = ("/bin/bash", "bash", "/bin/sh")


def with_argv(command: str | Sequence[str], request: pb.StartCommandRequest, launch: Callable[[], T]) -> T:
    """Fills in the request's program and launches it. A string gets the first shell that the sandbox has."""
    if not isinstance(command, str):
        request.spec.argv[:] = command
        return launch()
    for shell in SHELLS[:-1]:
        request.spec.argv[:] = [shell, "-c", command]
        with suppress(ProgramNotFoundError):
            return launch()
        # Another program is another request, but a repeat of the whole call must arrive at the same id.
        request.request_id = hashlib.sha256(request.request_id.encode()).hexdigest()
    request.spec.argv[:] = [SHELLS[-1], "-c", command]
    return launch()


def start(connection: Connection, request: pb.StartCommandRequest) -> Command:
    def undo(response: pb.StartCommandResponse) -> None:
        Command(connection, response.command.ref).kill()

    response = connection.create(rpc.START_COMMAND, request, undo)
    return Command(connection, response.command.ref)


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
        self._calls = ExitStack()
        self._input_failure: Exception | None = None
        # Input that fits goes with the request, which saves two round trips.
        small = list(chunks(stdin)) if isinstance(stdin, Whole) and len(stdin) <= CHUNK_BYTES else None
        if small is not None and len(small) <= 1:
            request.stdin = b"".join(small)
        else:
            request.spec.open_stdin = True

    def complete(self, command: str | Sequence[str]) -> RunResult:
        with self._calls:
            handle = None
            try:
                handle, messages = with_argv(command, self._request, lambda: self._connection.repeat(self._open))
                if self._request.spec.open_stdin:
                    self._calls.enter_context(runtime.beside(partial(self._feed, handle)))
                result = handle._collect(messages, self._on_output)
            except BaseException as error:
                never_started = handle is None and isinstance(error, Exception)
                if not (never_started or isinstance(error, UnreachableError | EpochEndedError)):
                    self._abandon(handle)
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

    def _open(self) -> tuple[Command, Iterator[pb.RunCommandResponse]]:
        given = self._request
        request = pb.RunCommandRequest(
            request_id=given.request_id,
            sandbox_id=given.sandbox_id,
            spec=given.spec,
            stdin=given.stdin,
            lossless=self._on_output is not None,
        )
        messages = self._calls.enter_context(self._connection.transport.stream(rpc.RUN_COMMAND, request))
        first = next(messages, None)
        if first is None or not first.HasField("started"):
            raise ProtocolError("the daemon didn't say that the command had started")
        return Command(self._connection, first.started.ref, len(given.stdin)), messages

    def _feed(self, handle: Command) -> None:
        try:
            handle.write(self._stdin)
            handle.close_input()
        except InputClosedError:
            pass
        except Exception as failure:
            # Closing the input would pass a part off as the whole.
            self._input_failure = failure
            self._end(handle)

    def _abandon(self, handle: Command | None) -> None:
        # Hang up first: a command doesn't end while a lossless reader has yet to take its output.
        self._calls.close()
        runtime.finish(lambda: self._end(handle))

    def _end(self, handle: Command | None) -> None:
        with suppress(SandtreeError):
            # Interrupted before the answer, only a repeat of the request can tell which command it started.
            (handle or start(self._connection, self._request)).kill()
