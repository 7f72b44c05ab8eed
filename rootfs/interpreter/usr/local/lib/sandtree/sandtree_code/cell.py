"""Runs one cell, and says how it ended."""

import signal
import time
from typing import Any

from .contexts import Context
from .output import clip
from .process import Process
from .request import Request
from .waiting import Budget, changing

#: With a context's start, these stay below `OVERHEAD` in the daemon.
COMPILE_SECONDS = 120
GRACE_SECONDS = 5


class Cell:
    def __init__(self, request: Request, context: Context) -> None:
        self._request, self._context = request, context
        self._time = Budget(request.timeout)
        self._compiling = Budget(COMPILE_SECONDS * request.pace)
        self._end: dict[str, Any] = {"language": context.language, "context": context.name}

    def run(self) -> dict[str, Any]:
        request, context = self._request, self._context
        with changing():
            context.cells.append(self)
        try:
            self._time.wait(lambda: context.cells[0] is self or request.interrupted)
            if context.cells[0] is self:
                self._take_turn()
            else:
                self._cut_short({}, ", and never began, as another cell had the context")
        finally:
            with changing():
                context.cells.remove(self)
        return {**self._end, "truncated": request.output.truncated, "stdout_truncated": "stdout" in request.output.cut}

    def _take_turn(self) -> None:
        request, context = self._request, self._context
        before = context.process
        process = context.start(request)
        self._end["context_restarted"] = before not in (None, process)
        if request.interrupted:
            return self._cut_short({}, ", and never began")
        started = time.monotonic()
        process.begin(request)

        def over() -> bool:
            return process.done is not None or process.status is not None

        def wait_with_clock(running: bool) -> bool:
            budget = self._time if running else self._compiling
            return budget.wait(lambda: over() or request.interrupted or process.clock != running)

        while not (over() or request.interrupted) and wait_with_clock(process.clock):
            pass
        cut_short = not over()
        # Twice, for code that takes the first as a hint.
        for _ in range(2):
            if not over():
                process.interrupt()
                Budget(GRACE_SECONDS * request.pace / 2).wait(over)
        if not over():
            process.stop()
            Budget(GRACE_SECONDS * request.pace).wait(over)
        self._conclude(process, cut_short)
        self._end.update(execution_count=process.cells, seconds=time.monotonic() - started)

    def _conclude(self, process: Process, cut_short: bool) -> None:
        done, context = process.done, self._context
        if done is None:
            with changing():
                if context.process is process:
                    context.stop()
            self._end["context_lost"] = bool(context.name)
        error = (done or {}).get("error") or {}
        if cut_short:
            self._cut_short(error, ", and was killed, as it would not stop" if done is None else "")
        elif done is None and process.stopped:
            self._fail("INTERRUPTED", 130, name="Interrupted", message="the context was restarted or deleted")
        elif done is None:
            status = process.status or 0
            self._fail("CRASHED", 128 - status if status < 0 else status, name="ContextCrashed", message=_death(status))
        elif code := done.get("exit_code") or int(bool(error)):
            self._fail("FAILED", code, **{"name": "ExitStatus", "message": f"the code exited with {code}", **error})
        else:
            self._end.update(status="OK", exit_code=0)

    def _cut_short(self, error: dict[str, Any], more: str) -> None:
        if self._time.left <= 0:
            status, code, name, message = "TIMED_OUT", 124, "Timeout", f"took over {self._request.timeout:g} s"
        elif self._compiling.left <= 0:
            status, code, name, message = "TIMED_OUT", 124, "Timeout", "took too long to compile"
        else:
            status, code, name, message = "INTERRUPTED", 130, "Interrupted", "was interrupted"
        self._fail(status, code, **{**error, "name": name, "message": f"the cell {message}{more}"})

    def _fail(self, status: str, code: int, /, **error: Any) -> None:
        limits = {"name": 200, "message": 10_000, "traceback": 100_000}
        texts = {key: clip(str(error.get(key) or ""), most) for key, most in limits.items()}
        line = error.get("line")
        line = line if isinstance(line, int) and 0 < line < 2**32 else 0
        self._end.update(status=status, exit_code=code & 0xFF, error={**texts, "line": line})


def _death(status: int) -> str:
    if status >= 0:
        return f"the context's process exited with {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"the context's process died of signal {-status} ({signal.strsignal(-status)}){hint}"
