"""Calls on one command, and its output as one stream, however many calls it takes to read it."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from sandtree import _proto as pb
from sandtree._data import Capture
from sandtree._proto import rpc
from sandtree._wire import decode
from sandtree.errors import ProtocolError, SandtreeError, UnreachableError
from sandtree.types import CommandInfo, CommandResult, Output, OutputStream, RunResult

from . import runtime
from .connection import Connection, Retries


class AsyncCommand:
    """A handle to a command in one epoch of one sandbox. Dropping it leaves the command running."""

    def __init__(self, connection: Connection, ref: pb.CommandRef, input_offset: int | None = None) -> None:
        self._connection = connection
        self._ref = ref
        self._input_offset = input_offset
        self._input_lock = runtime.Lock()

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id} of {self._ref.sandbox_id}, epoch {self.epoch}>"

    @property
    def id(self) -> str:
        return self._ref.command_id

    @property
    def epoch(self) -> int:
        return self._ref.epoch

    async def info(self) -> CommandInfo:
        response = await self._connection.call(rpc.GET_COMMAND, pb.GetCommandRequest(command=self._ref))
        return decode(CommandInfo, response.command)

    async def wait(self, timeout: float | None = None) -> CommandResult:
        """Answers when the command has ended. After `timeout` seconds it raises TimeoutError; the command runs on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        request = pb.WaitCommandRequest(command=self._ref)
        retries = Retries(self._connection)
        while deadline is None or deadline > time.monotonic():
            try:
                # A longer deadline than a day would only risk an overflow in gRPC.
                left = None if deadline is None else min(deadline - time.monotonic(), 86_400)
                response = await self._connection.transport.unary(rpc.WAIT_COMMAND, request, left)
                return decode(CommandResult, response.command.result)
            except SandtreeError as error:
                # The daemon's gRPC server reports a deadline that it noticed first as CANCELLED.
                if deadline is None or error.reason or error.code not in ("DEADLINE_EXCEEDED", "CANCELLED"):
                    await retries.after(error)
                    await self._regain(retries, error)
        if (result := (await self.info()).result) is None:
            raise TimeoutError(f"command {self.id} is still running after {timeout} s")
        return result

    async def output(
        self, *, stdout_offset: int = 0, stderr_offset: int = 0, follow: bool = True, lossless: bool = False
    ) -> AsyncGenerator[Output, None]:
        """The output from these offsets, carrying on if the connection breaks. No byte comes twice.

        Without `follow`, it stops at what is there now. With `lossless`, the command waits for this reader, as it would
        for a pipe, so nothing more is dropped.
        """
        request = pb.ReadOutputRequest(
            command=self._ref,
            stdout_offset=stdout_offset,
            stderr_offset=stderr_offset,
            lossless=lossless,
            no_wait=not follow,
        )
        async with aclosing(self._events(request)) as events:
            async for event in events:
                if isinstance(event, Output):
                    yield event

    async def collect(self) -> RunResult:
        """Waits for the end, and returns the result with the output."""
        return await self._collect(None, None)

    async def write(self, data: runtime.Source) -> None:
        """Answers when the guest has taken all of `data` as input. A command should have one writer at a time."""
        async with self._input_lock:
            async for chunk in runtime.chunks(data):
                await self._send(chunk, close=False)

    async def close_input(self) -> None:
        """Ends the input. A terminal gets its end-of-file character."""
        async with self._input_lock:
            await self._send(b"", close=True)

    async def signal(self, number: int) -> None:
        """Sends a Linux signal to the command's process group."""
        await self._connection.call_once(rpc.SIGNAL_COMMAND, pb.SignalCommandRequest(command=self._ref, signal=number))

    async def kill(self) -> CommandResult:
        """Ends the whole process tree, a service's too, and answers when it is gone."""
        response = await self._connection.call(rpc.KILL_COMMAND, pb.KillCommandRequest(command=self._ref))
        return decode(CommandResult, response.command.result)

    async def resize(self, rows: int, columns: int) -> None:
        request = pb.ResizeTerminalRequest(command=self._ref, size=pb.TerminalSize(rows=rows, columns=columns))
        await self._connection.call(rpc.RESIZE_TERMINAL, request)

    async def _send(self, data: bytes, *, close: bool) -> None:
        # Taken out, so that the write after a failed or cancelled one asks the daemon where the input stands.
        offset, self._input_offset = self._input_offset, None
        if offset is None:
            offset = (await self.info()).stdin_bytes
        request = pb.WriteInputRequest(command=self._ref, offset=offset, data=data, close=close)
        taken = (await self._connection.call(rpc.WRITE_INPUT, request)).next_offset
        if taken < offset + len(data):
            raise ProtocolError(f"the daemon took input up to byte {taken} of {offset + len(data)}")
        self._input_offset = taken

    async def _regain(self, retries: Retries, error: SandtreeError) -> None:
        """A silent command can outlast many restarts, so a short call shows that the daemon is back."""
        if isinstance(error, UnreachableError):
            await self.info()
            retries.reset()

    async def _collect(
        self, opened: AsyncIterator[pb.RunCommandResponse] | None, on_output: Callable[[Output], object] | None
    ) -> RunResult:
        stdout, stderr = Capture(), Capture()
        request = pb.ReadOutputRequest(command=self._ref, lossless=on_output is not None)
        async with aclosing(self._events(request, opened)) as events:
            while isinstance(event := await anext(events), Output):
                (stdout if event.stream is OutputStream.STDOUT else stderr).push(event.dropped_bytes, event.data)
                if on_output is not None:
                    on_output(event)
        return RunResult(
            **vars(event),
            stdout_kept=stdout.data,
            stderr_kept=stderr.data,
            stdout_dropped=stdout.dropped,
            stderr_dropped=stderr.dropped,
            stdout_dropped_at=stdout.dropped_at,
            stderr_dropped_at=stderr.dropped_at,
        )

    async def _events(
        self, request: pb.ReadOutputRequest, opened: AsyncIterator[pb.RunCommandResponse] | None = None
    ) -> AsyncGenerator[Output | CommandResult, None]:
        """Reads on from `opened`, if given. The request's offsets are always those of the next bytes."""
        retries = Retries(self._connection)
        while True:
            try:
                async with aclosing(self._messages(request, opened)) as messages:
                    async for message in messages:
                        retries.reset()
                        if message.HasField("ended"):
                            yield decode(CommandResult, message.ended.result)
                            return
                        output = decode(Output, message.output)
                        if output.stream is not OutputStream.UNSPECIFIED:
                            _advance(request, output)
                            yield output
                if request.no_wait:
                    return
                raise ProtocolError("the daemon stopped the output with no end")
            except SandtreeError as error:
                opened = None
                await retries.after(error)
                await self._regain(retries, error)

    async def _messages(
        self, request: pb.ReadOutputRequest, opened: AsyncIterator[pb.RunCommandResponse] | None
    ) -> AsyncGenerator[pb.RunCommandResponse | pb.ReadOutputResponse, None]:
        if opened is not None:
            async for first in opened:
                yield first
            return
        async with self._connection.transport.stream(rpc.READ_OUTPUT, request) as messages:
            async for message in messages:
                yield message


def _advance(request: pb.ReadOutputRequest, output: Output) -> None:
    field = f"{output.stream}_offset"
    if (offset := getattr(request, field)) + output.dropped_bytes != output.offset:
        raise ProtocolError(f"the daemon's output jumped from byte {offset} to byte {output.offset}")
    setattr(request, field, output.offset + len(output.data))
