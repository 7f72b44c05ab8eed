"""Cells of code, what they give, and the contexts that keep their state. The guest chose all of this text."""

import json
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Self

from sandtree.errors import CodeFailedError, OutputCutError

from .commands import OutputStream


class CellStatus(StrEnum):
    UNSPECIFIED = auto()
    OK = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    INTERRUPTED = auto()
    CRASHED = auto()


@dataclass(frozen=True, kw_only=True)
class Context:
    name: str
    language: str
    cwd: str
    busy: bool
    execution_count: int
    pid: int
    """0 while it has no process."""


@dataclass(frozen=True, kw_only=True)
class CodeOutput:
    """A piece of what a cell printed. It can end in the middle of a line."""

    stream: OutputStream
    text: str


@dataclass(frozen=True, kw_only=True)
class Table:
    """A data frame or a query's rows: at most the first 1,000 rows and 200 columns."""

    columns: list[str]
    rows: list[list[str | int | float | bool | None]]
    """None is a missing value. Whatever fits no other type is text."""
    total_rows: int
    total_columns: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """One value, in each form that it has. A form that it lacks is None."""

    main: bool
    """It is the value of the cell's last expression, and not something that the cell displayed."""
    text: str
    table: Table | None
    formats: dict[str, bytes] = field(repr=False)
    """The other forms, by media type."""

    @property
    def png(self) -> bytes | None:
        return self.formats.get("image/png")

    @property
    def jpeg(self) -> bytes | None:
        return self.formats.get("image/jpeg")

    @property
    def svg(self) -> str | None:
        return self._as_text("image/svg+xml")

    @property
    def html(self) -> str | None:
        return self._as_text("text/html")

    @property
    def markdown(self) -> str | None:
        return self._as_text("text/markdown")

    @property
    def latex(self) -> str | None:
        return self._as_text("text/latex")

    @property
    def json(self) -> Any:
        """Parsed. It raises ValueError if the guest sent something else."""
        text = self._as_text("application/json")
        return None if text is None else json.loads(text)

    def _as_text(self, media_type: str) -> str | None:
        data = self.formats.get(media_type)
        return None if data is None else data.decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class CodeError:
    """Why a cell failed. It is a value, and no exception."""

    name: str
    message: str
    line: int
    """In the cell, from 1. 0 is unknown."""
    traceback: str


@dataclass(frozen=True, kw_only=True)
class Execution:
    """All that a cell gave."""

    status: CellStatus
    stdout_excerpt: str
    """For showing. If it was cut, it ends with a line that says so, and so does `stderr`."""
    stderr: str
    results: list[Result]
    error: CodeError | None
    exit_code: int
    """What the code would exit with as a script: its own code, 1 for an error, 124 for a time-out."""
    language: str
    context: str
    execution_count: int
    """How many cells the context's process has begun, with this one."""
    context_lost: bool
    """The context's state ended with this cell."""
    context_restarted: bool
    """The context had died since its last cell, so this one ran in a new process."""
    truncated: bool
    """Some output was dropped: a cell gives at most 12 MiB besides its main result, and one result at most 3 MiB."""
    stdout_truncated: bool
    duration: float
    command_id: str
    """The command that the cell was, as `undo` lists it."""

    @property
    def ok(self) -> bool:
        return self.status is CellStatus.OK

    @property
    def stdout(self) -> str:
        """Raises `OutputCutError` if any of it is missing."""
        if self.stdout_truncated:
            raise OutputCutError(
                "the cell printed too much, and the rest was dropped; for all of it, have the code write a file,"
                " and for what is left, use `stdout_excerpt`"
            )
        return self.stdout_excerpt

    @property
    def result(self) -> Result | None:
        """The value of the last expression."""
        return next((result for result in reversed(self.results) if result.main), None)

    @property
    def text(self) -> str | None:
        """That value, as text."""
        return None if self.result is None else self.result.text

    def check(self) -> Self:
        """Raises `CodeFailedError` unless the cell succeeded."""
        if self.ok:
            return self
        message = f"the cell failed ({self.status.replace('_', ' ')})"
        if cause := self.error:
            where = f" at line {cause.line}" if cause.line else ""
            message = f"the cell failed{where}: {f'{cause.name}: {cause.message}'[:1000]!r}"
        error = CodeFailedError(message)
        error.execution = self
        raise error
