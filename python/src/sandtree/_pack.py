"""A local folder as a stream of tar."""

import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from sandtree._data import CHUNK_BYTES


def pack(root: Path) -> Iterator[bytes]:
    """Keeps links, modes and times, and leaves out pipes, sockets and devices."""
    buffer = bytearray()
    for piece in _pieces(root):
        buffer += piece
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer[:CHUNK_BYTES])
            del buffer[:CHUNK_BYTES]
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)


def folder_size(root: Path) -> int:
    """The bytes of all the files that `pack` takes."""
    found = (os.lstat(os.path.join(folder, name)) for folder, _, names in os.walk(root) for name in names)
    return sum(each.st_size for each in found if stat.S_ISREG(each.st_mode))


def _pieces(root: Path) -> Iterator[bytes]:
    folders = [root]
    while folders:
        for path in sorted(folders.pop().iterdir()):
            found = path.lstat()
            entry = tarfile.TarInfo(str(path.relative_to(root)))
            entry.mode, entry.mtime = found.st_mode & 0o777, max(0, int(found.st_mtime))
            if stat.S_ISDIR(found.st_mode):
                entry.type = tarfile.DIRTYPE
                folders.append(path)
            elif stat.S_ISLNK(found.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif stat.S_ISREG(found.st_mode):
                entry.size = found.st_size
            else:
                continue
            yield entry.tobuf(tarfile.GNU_FORMAT)
            if entry.size:
                yield from _contents(path, entry.size)
                yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _contents(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size:
            piece = file.read(min(size, CHUNK_BYTES))
            if not piece:
                raise OSError(f"{path} shrank while it was being read")
            size -= len(piece)
            yield piece
