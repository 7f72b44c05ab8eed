"""Files, and what differs between two snapshots."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto
from posixpath import basename


class ChangeKind(StrEnum):
    """A process that is ADDED has started, and one that is REMOVED has ended."""

    UNSPECIFIED = auto()
    ADDED = auto()
    CHANGED = auto()
    REMOVED = auto()


class FileKind(StrEnum):
    UNSPECIFIED = auto()
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    OTHER = auto()


class FileEventKind(StrEnum):
    UNSPECIFIED = auto()
    CREATED = auto()
    MODIFIED = auto()
    REMOVED = auto()
    OVERFLOW = auto()
    """Events were lost: look at the whole folder again."""


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    path: str
    kind: FileKind
    size: int
    mode: int
    uid: int
    gid: int
    owner: str
    group: str
    modify_time: datetime
    link_target: str
    change_time: datetime | None = None
    """When the content or the attributes last changed (ctime). `None` in a diff, and in a sandbox of Sandtree 0.1."""

    @property
    def name(self) -> str:
        return basename(self.path)


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    kind: FileEventKind
    path: str
    """Relative to the watched folder."""
    is_folder: bool


@dataclass(frozen=True, kw_only=True)
class FileChange:
    kind: ChangeKind
    file: FileInfo
    """As it is afterwards, or as it was if it is removed."""

    def __str__(self) -> str:
        slash = "/" if self.file.kind is FileKind.FOLDER and self.file.path != "/" else ""
        return f"{self.kind:7}  {_printable(self.file.path)}{slash}"


@dataclass(frozen=True, kw_only=True)
class ProcessChange:
    kind: ChangeKind
    pid: int
    argv: list[str]

    def __str__(self) -> str:
        verb = {ChangeKind.ADDED: "started", ChangeKind.REMOVED: "ended"}.get(self.kind, self.kind)
        line = " ".join(self.argv)
        return f"{verb:7}  {self.pid} {_printable(line[:200])}{'…' if len(line) > 200 else ''}"


@dataclass(frozen=True, kw_only=True)
class Diff:
    """What differs between two snapshots. It prints as a line per change, and is false if there is none."""

    files: list[FileChange]
    processes: list[ProcessChange]

    def __bool__(self) -> bool:
        return bool(self.files or self.processes)

    def __str__(self) -> str:
        return "\n".join(str(change) for change in (*self.files, *self.processes)) or "no changes"


def _printable(text: str) -> str:
    """A guest chose it, so it must neither add a line nor drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
