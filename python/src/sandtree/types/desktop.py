"""The screen and pointer of a desktop."""

import os
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple


class PointerButton(StrEnum):
    UNSPECIFIED = auto()
    LEFT = auto()
    MIDDLE = auto()
    RIGHT = auto()


class Point(NamedTuple):
    """In pixels from the top left corner."""

    x: int
    y: int


@dataclass(frozen=True, kw_only=True)
class Screenshot:
    png: bytes = field(repr=False)
    """The guest chose these bytes."""
    width: int
    height: int
    pointer: Point
    """Where the pointer is. It is not drawn."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the PNG to a file on this machine."""
        Path(path).write_bytes(self.png)
