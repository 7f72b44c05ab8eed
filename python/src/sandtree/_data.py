"""Bytes on their way in and out, in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

from sandtree.errors import InvalidArgumentError, TooLargeError

CHUNK_BYTES = 1 << 20
"""The most that one message carries."""
KEPT_BYTES = 8 << 20
MAX_READ_BYTES = 1 << 30
MAX_DOWNLOAD_BYTES = 64 << 30
MAX_DOCUMENT_BYTES = 1 << 20


@runtime_checkable
class Reader(Protocol):
    def read(self, size: int, /) -> bytes: ...


Whole = str | bytes | bytearray | memoryview
"""Data that can be sent again. Text is sent as UTF-8."""
Source = Whole | Reader | Iterable[bytes]


def chunks(source: Source) -> Iterator[bytes]:
    """Pieces that fit a message. None is empty."""
    for piece in _pieces(source):
        if not isinstance(piece, Whole):
            raise InvalidArgumentError(f"data must be text or bytes, not {type(piece).__name__}")
        view = memoryview(piece.encode() if isinstance(piece, str) else piece)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        for start in range(0, len(view), CHUNK_BYTES):
            yield bytes(view[start : start + CHUNK_BYTES])


def _pieces(source: Source) -> Iterator[Whole]:
    if isinstance(source, Whole):
        yield source
    elif isinstance(source, Reader):
        # `read` would hold back what a pipe has given until it had a whole chunk.
        read = getattr(source, "read1", source.read)
        while piece := read(CHUNK_BYTES):
            yield piece
    else:
        yield from source


def read_document(path: str | os.PathLike[str]) -> bytes:
    """A local file that is parsed whole: a Dockerfile, a Compose file, or logins."""
    with open(path, "rb") as file:
        data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InvalidArgumentError(f"{os.fspath(path)} is larger than 1 MiB")
    return data


class Limit:
    """Counts what a guest sends."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def take(self, data: bytes) -> bytes:
        self._left -= len(data)
        if self._left < 0:
            raise TooLargeError(f"the sandbox sent more than the limit of {self._limit} bytes")
        return data


class Capture:
    """One output stream: all of it, or its start and its end."""

    def __init__(self, kept: int = KEPT_BYTES) -> None:
        self._kept = kept
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def push(self, gap: int, data: bytes) -> None:
        """Adds `data`, which follows `gap` bytes that the daemon dropped."""
        if gap:
            # There is only ever one hole, so what lies between two of them goes too.
            self.dropped += gap + len(self._tail)
            self._tail.clear()
        room = 0 if self.dropped else self._kept - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._kept)
        del self._tail[:excess]
        self.dropped += excess

    @property
    def data(self) -> bytes:
        return b"".join((self._head, self._tail))

    @property
    def dropped_at(self) -> int | None:
        return len(self._head) if self.dropped else None
