"""Commands, their results and their output."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from functools import cached_property
from typing import Self

from sandtree.errors import CommandFailedError


class EndReason(StrEnum):
    UNSPECIFIED = auto()
    EXITED = auto()
    TIMED_OUT = auto()
    KILLED = auto()
    OUT_OF_MEMORY = auto()


class OutputStream(StrEnum):
    UNSPECIFIED = auto()
    STDOUT = auto()
    STDERR = auto()


@dataclass(frozen=True)
class TerminalSize:
    rows: int = 24
    columns: int = 80


@dataclass(frozen=True, kw_only=True)
class CommandRef:
    sandbox_id: str
    epoch: int
    command_id: str


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: str
    timeout: float
    background: bool
    open_stdin: bool
    terminal: TerminalSize | None
    service: str


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    reason: EndReason
    exit_code: int
    """As a shell reports it: the exit status, or 128 plus the signal."""
    signal: int
    duration: float
    cpu_time: float
    peak_memory_bytes: int

    @property
    def ok(self) -> bool:
        return self.reason is EndReason.EXITED and self.exit_code == 0

    @property
    def timed_out(self) -> bool:
        return self.reason is EndReason.TIMED_OUT

    @property
    def out_of_memory(self) -> bool:
        return self.reason is EndReason.OUT_OF_MEMORY


@dataclass(frozen=True, kw_only=True)
class RunResult(CommandResult):
    """A result with its output: of each stream, all of it, or its first 8 MiB and its last 8 MiB."""

    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_dropped: int
    """How many bytes are missing from the middle."""
    stderr_dropped: int
    stdout_dropped_at: int | None
    """Where in `stdout_bytes` they are missing, if any are."""
    stderr_dropped_at: int | None

    @cached_property
    def stdout(self) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Self:
        """Raises `CommandFailedError` unless the command exited with 0."""
        if self.ok:
            return self
        how = f"exit code {self.exit_code}" if self.reason is EndReason.EXITED else self.reason.replace("_", " ")
        said = (self.stderr or self.stdout).strip()[-1000:]
        error = CommandFailedError(f"the command failed ({how})" + (f": {said!r}" if said else ""))
        error.result = self
        raise error


@dataclass(frozen=True, kw_only=True)
class CommandInfo:
    ref: CommandRef
    spec: CommandSpec
    pid: int
    start_time: datetime
    result: CommandResult | None
    """None while it runs."""
    stdout_bytes: int
    """How much it has printed, dropped bytes included."""
    stderr_bytes: int
    stdin_bytes: int
    restarts: int


@dataclass(frozen=True, kw_only=True)
class Output:
    """A piece of one stream. It can end in the middle of a line or of a character."""

    stream: OutputStream
    offset: int
    data: bytes
    dropped_bytes: int
    """How many bytes just before `offset` this reader will never get."""
