# Generated from _async/code.py by scripts/python-generate.sh. Do not edit.
"""A sandbox's calls on its code interpreter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, duration
from sandtree.errors import InvalidArgumentError
from sandtree.types import Context, Execution, OutputStream, Result

from . import runtime
from .cell import Cell, running
from .connection import Connection, new_request_id

_MAX_CELL_BYTES = 1_000_000


class CodeCalls:
    _connection: Connection
    id: str

    def run_code(
        self,
        code: str,
        language: str | None = None,
        *,
        context: Context | str | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        stdin: runtime.Source | None = None,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[Result], object] | None = None,
        check: bool = False,
        request_id: str | None = None,
    ) -> Execution:
        """Runs a cell to its end. Code that fails is a result; with `check` it raises CodeFailedError.

        "python", "javascript", "typescript", "bash" and "sql" keep their state in a `context`, which is made if there
        is none of that name. "go", "rust", "java" and "cpp" take a whole program. By default, the language is the
        context's, or else the template's.

        `timeout` is in seconds, and 0 is no limit. Reaching it is a result. With None, reaching the sandbox's default
        raises CodeTimeoutError. At a time-out, or if this call is interrupted or cancelled, the code is interrupted.
        The context stays, unless the code won't stop.
        """
        callbacks = {OutputStream.STDOUT: on_stdout, OutputStream.STDERR: on_stderr}
        stream = self.stream_code(
            code, language, context=context, timeout=timeout, env=env, stdin=stdin, request_id=request_id
        )
        with stream as cell, closing(cell.events()) as events:
            for event in events:
                if isinstance(event, Result):
                    if on_result is not None:
                        on_result(event)
                elif (on_text := callbacks[event.stream]) is not None:
                    on_text(event.text)
            execution = cell.collect()
        return execution.check() if check else execution

    @contextmanager
    def stream_code(
        self,
        code: str,
        language: str | None = None,
        *,
        context: Context | str | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        stdin: runtime.Source | None = None,
        request_id: str | None = None,
    ) -> Iterator[Cell]:
        """As `run_code`, but gives the cell once it has started. Leaving the block before its end interrupts it."""
        request = pb.RunCodeRequest(
            request_id=request_id or new_request_id(),
            sandbox_id=self.id,
            code=code,
            language=language,
            context=_name(context or ""),
            timeout=duration(timeout),
            env=env,
            stdin=_input(code, b"" if stdin is None else stdin),
        )
        with running(self._connection, request) as cell:
            yield cell

    def contexts(self) -> list[Context]:
        response = self._connection.call(rpc.LIST_CONTEXTS, pb.ListContextsRequest(sandbox_id=self.id))
        return [decode(Context, context) for context in response.contexts]

    def create_context(self, name: str, language: str | None = None, *, cwd: str | None = None) -> Context:
        """Answers when it is ready. `run_code` makes contexts too, so this is for `cwd`, or to start one ahead."""
        request = pb.CreateContextRequest(sandbox_id=self.id, name=name, language=language, cwd=cwd)
        return decode(Context, (self._connection.call(rpc.CREATE_CONTEXT, request)).context)

    def restart_context(self, context: Context | str) -> Context:
        """Drops its state, and ends the cell that it is running. Answers when it is ready again."""
        request = pb.RestartContextRequest(sandbox_id=self.id, name=_name(context))
        return decode(Context, (self._connection.call(rpc.RESTART_CONTEXT, request)).context)

    def delete_context(self, context: Context | str, *, missing_ok: bool = False) -> None:
        request = pb.DeleteContextRequest(sandbox_id=self.id, name=_name(context))
        self._connection.delete(rpc.DELETE_CONTEXT, request, missing_ok=missing_ok)


def _name(context: Context | str) -> str:
    return context.name if isinstance(context, Context) else context


def _input(code: str, stdin: runtime.Source) -> bytes:
    """All of it goes with the request, so a source that never ends must not be read to its end."""
    room, data, pieces = _MAX_CELL_BYTES - len(code.encode()), bytearray(), runtime.chunks(stdin)
    while len(data) <= room:
        if not (piece := next(pieces, b"")):
            return bytes(data)
        data += piece
    raise InvalidArgumentError(f"the code, with its input, has over {_MAX_CELL_BYTES} bytes; put large data in a file")
