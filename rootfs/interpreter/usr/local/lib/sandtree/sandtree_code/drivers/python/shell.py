"""How a cell is interrupted, and what is said of its error."""

import asyncio
import signal
import sys
import traceback
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core import page
from traitlets import Type

from .. import channel
from . import results


class Shell(ZMQInteractiveShell):
    displayhook_class = Type(results.LastValue)
    display_pub_class = Type(results.Displayed)
    #: With no terminal between, `!command` prints plain text and reads the cell's input.
    system = ZMQInteractiveShell.system_raw
    #: The last cell's error and exit code.
    outcome: tuple[dict[str, object] | None, int | None] | None = None

    def init_display_formatter(self) -> None:
        self.display_formatter = results.Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def init_events(self) -> None:
        super().init_events()
        self.events.register("post_run_cell", self._conclude)

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", page.as_hook(page.display_page), 0)

    def transform_cell(self, raw_cell: str) -> str:
        """Puts back the blank lines that IPython drops from the start, so that lines keep their numbers."""
        blank = sum(1 for _ in takewhile(str.isspace, raw_cell.splitlines(keepends=True)))
        return "\n" * blank + str(super().transform_cell(raw_cell))

    async def run_ast_nodes(self, nodes: Any, cell_name: str, *arguments: Any, **options: Any) -> Any:
        task, self._cell_name = asyncio.current_task(), cell_name

        def interrupt(*_: object) -> None:
            channel.interrupted()
            if task is None or asyncio.current_task(task.get_loop()) is task:
                raise KeyboardInterrupt
            # The cell is waiting. An exception here would end the kernel's loop.
            task.get_loop().call_soon_threadsafe(task.cancel)

        before = signal.signal(signal.SIGINT, interrupt)
        try:
            if channel.interrupted():
                raise KeyboardInterrupt
            failed = await super().run_ast_nodes(nodes, cell_name, *arguments, **options)
            # IPython would draw them later, where nothing can interrupt it.
            if plots := sys.modules.get("matplotlib_inline.backend_inline"):
                plots.flush_figures()
            return failed
        except KeyboardInterrupt as error:
            options["result"].error_in_exec = error
            return True
        finally:
            signal.signal(signal.SIGINT, before)

    def _showtraceback(self, kind: object, error: object, lines: list[str]) -> None:
        self._last_traceback = lines

    def _conclude(self, result: Any) -> None:
        results.flush()
        error = result and (result.error_before_exec or result.error_in_exec)
        if error is None:
            return
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = (error.code or 0) & 0xFF
            self.outcome = ({"line": self._line(error)} if code else None, code)
            return
        text = self.InteractiveTB.stb2text(self._last_traceback or [])
        about = {"name": type(error).__name__, "message": "", "line": self._line(error), "traceback": text}
        with suppress(Exception):
            about["message"] = error.msg if isinstance(error, SyntaxError) else str(error)
        self.outcome = (about, None)

    def _line(self, error: BaseException) -> int:
        """The innermost one that is in this cell."""
        name = getattr(self, "_cell_name", None)
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == name]
        return lines[-1] if lines else getattr(error, "lineno", None) or 0
