"""One cell of code, and its events as one stream, however many calls it takes to read them."""

import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode
from sandtree.errors import CodeTimeoutError, EpochEndedError, ProtocolError, SandtreeError, UnreachableError
from sandtree.types import CodeOutput, Execution, OutputStream, Result, Table

from . import runtime
from .command import AsyncCommand
from .connection import Connection, Retries

# The interpreter itself ends code that won't stop, well within this.
_STOP_SECONDS = 90


class AsyncCell:
    """A cell that has started. One reader can use it at a time, and anybody can interrupt it."""

    def __init__(self, connection: Connection, request: pb.RunCodeRequest) -> None:
        self._connection = connection
        self._request = request
        self._call = AsyncExitStack()
        self._messages: AsyncIterator[pb.RunCodeResponse] | None = None
        self._ref = pb.CommandRef()
        self._printed: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._results: list[Result] = []
        self._end: pb.CellEnd | None = None

    def __repr__(self) -> str:
        return f"<AsyncCell {self.command_id} of {self._request.sandbox_id}>"

    @property
    def command_id(self) -> str:
        return self._ref.command_id

    async def events(self) -> AsyncGenerator[CodeOutput | Result, None]:
        """What is still to come, in the order in which the code made it. Nothing comes twice."""
        while self._end is None:
            if event := self._keep(await self._receive()):
                yield event
        self._raise_for_default_timeout(self._end)

    async def collect(self) -> Execution:
        """Waits for the end, and returns all that the cell gave, with what `events` has given."""
        while self._end is None:
            self._keep(await self._receive())
        self._raise_for_default_timeout(self._end)
        return self._execution(self._end)

    async def interrupt(self) -> None:
        """As Ctrl-C would. The context stays, unless the code won't stop. After the end it does nothing."""
        request = pb.SignalCommandRequest(command=self._ref, signal=signal.SIGINT)
        await self._connection.call(rpc.SIGNAL_COMMAND, request)

    def _execution(self, end: pb.CellEnd) -> Execution:
        stdout, stderr = ("".join(self._printed[stream]) for stream in ("stdout", "stderr"))
        return decode(
            Execution,
            end,
            stdout_excerpt=stdout,
            stderr=stderr,
            results=list(self._results),
            command_id=self.command_id,
        )

    def _raise_for_default_timeout(self, end: pb.CellEnd) -> None:
        if end.status == pb.CellStatus.CELL_STATUS_TIMED_OUT and not self._request.HasField("timeout"):
            late = CodeTimeoutError(
                f"the cell reached a default time-out ({end.error.message[:200]!r}); give it a `timeout`, or 0 for none"
            )
            late.execution = self._execution(end)
            raise late

    def _keep(self, message: pb.RunCodeResponse) -> CodeOutput | Result | None:
        self._request.offset = message.offset
        match message.WhichOneof("event"):
            case "stdout" | "stderr" as stream:
                self._printed[stream].append(text := getattr(message, stream))
                return CodeOutput(stream=OutputStream(stream), text=text)
            case "result":
                self._results.append(result := _result(message.result))
                return result
            case "ended":
                self._end = message.ended
        return None

    async def _receive(self) -> pb.RunCodeResponse:
        retries, cut = Retries(self._connection), False
        while True:
            try:
                # Taken out, so that the read after a failed or cancelled one makes the call again.
                messages, self._messages = self._messages, None
                if messages is None:
                    messages = await self._open()
                    # A silent cell can outlast many restarts of the daemon.
                    if cut:
                        retries.reset()
                if (message := await anext(messages, None)) is None:
                    raise ProtocolError("the daemon stopped the cell's events with no end")
                self._messages = messages
                return message
            except SandtreeError as error:
                cut = isinstance(error, UnreachableError)
                await retries.after(error)

    async def _open(self) -> AsyncIterator[pb.RunCodeResponse]:
        await self._call.aclose()
        messages = await self._call.enter_async_context(self._connection.transport.stream(rpc.RUN_CODE, self._request))
        first = await anext(messages, None)
        if first is None or not first.HasField("started"):
            raise ProtocolError("the daemon didn't say that the cell had started")
        self._ref = first.started
        return messages

    async def _start(self) -> None:
        try:
            self._messages = await self._connection.repeat(self._open)
        except Exception:
            raise
        except BaseException:
            await runtime.finish(self._stop)
            raise

    async def _stop(self) -> None:
        with suppress(SandtreeError):
            # Interrupted before the answer, only a repeat of the request can tell which command it started.
            if not self.command_id:
                await self._connection.repeat(self._open)
            await self.interrupt()
            command = AsyncCommand(self._connection, self._ref)
            try:
                await command.wait(_STOP_SECONDS)
            except TimeoutError:
                await command.kill()


@asynccontextmanager
async def running(connection: Connection, request: pb.RunCodeRequest) -> AsyncIterator[AsyncCell]:
    """Starts a cell, which does not outlast the block."""
    cell = AsyncCell(connection, request)
    async with cell._call:
        await cell._start()
        lost = False
        try:
            yield cell
        except (UnreachableError, EpochEndedError):
            lost = cell._messages is None
            raise
        finally:
            if cell._end is None and not lost:
                await runtime.finish(cell._stop)


def _result(result: pb.CodeResult) -> Result:
    rows = [
        [getattr(value, kind) if (kind := value.WhichOneof("kind")) else None for value in row.values]
        for row in result.table.rows
    ]
    return decode(Result, result, table=decode(Table, result.table, rows=rows) if result.HasField("table") else None)
