"""Commands, their results and their output."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from functools import cached_property
from typing import Self

from sandtree.errors import CommandFailedError, OutputCutError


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
    """A result with its output. In text, bytes that are not UTF-8 become U+FFFD."""

    stdout_kept: bytes
    """All of the stream, or its first 8 MiB and its last 8 MiB."""
    stderr_kept: bytes
    stdout_dropped: int
    """How many bytes are missing from the middle."""
    stderr_dropped: int
    stdout_dropped_at: int | None
    """Where in `stdout_kept` they are missing, if any are."""
    stderr_dropped_at: int | None

    @property
    def stdout_bytes(self) -> bytes:
        """Raises `OutputCutError` if any are missing."""
        return _whole("stdout", self.stdout_kept, self.stdout_dropped)

    @property
    def stderr_bytes(self) -> bytes:
        """Raises `OutputCutError` if any are missing."""
        return _whole("stderr", self.stderr_kept, self.stderr_dropped)

    @cached_property
    def stdout(self) -> str:
        """Raises `OutputCutError` if any of it is missing."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stdout_excerpt(self) -> str:
        """For showing. Where bytes are missing, a line says how many."""
        return _excerpt(self.stdout_kept, self.stdout_dropped, self.stdout_dropped_at)

    @cached_property
    def stderr(self) -> str:
        """Where bytes are missing, a line says how many."""
        return _excerpt(self.stderr_kept, self.stderr_dropped, self.stderr_dropped_at)

    def check(self) -> Self:
        """Raises `CommandFailedError` unless the command exited with 0."""
        if self.ok:
            return self
        how = f"exit code {self.exit_code}" if self.reason is EndReason.EXITED else self.reason.replace("_", " ")
        said = (self.stderr or self.stdout_excerpt).strip()[-1000:]
        error = CommandFailedError(f"the command failed ({how})" + (f": {said!r}" if said else ""))
        error.result = self
        raise error


def _whole(stream: str, kept: bytes, dropped: int) -> bytes:
    if dropped:
        raise OutputCutError(
            f"{dropped} bytes of {stream} are missing; for all of it, use `on_output` or have the command write a file,"
            f" and for what is left, `{stream}_kept`"
        )
    return kept


def _excerpt(kept: bytes, dropped: int, at: int | None) -> str:
    marked = kept if at is None else kept[:at] + f"\n[{dropped} bytes are missing here]\n".encode() + kept[at:]
    return marked.decode(errors="replace")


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
