"""Unpacking a tar archive that a guest wrote.

`LocalFolder` keeps every write inside the target; this file decides which entries are allowed, and bounds their memory.
`tarfile` only decodes single headers: its reader holds extensions of any size, and early 3.11 has no filters.
"""

import os
import re
import sys
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import closing

from sandtree._local import LocalFolder, Names
from sandtree.errors import RefusedError, TooLargeError

MAX_ENTRIES = 2_000_000
MAX_PATH_BYTES = 4096
MAX_NAMES_BYTES = 256 << 20
"""Of all names together, since they are remembered."""
MAX_HEADER_BYTES = 1 << 20
"""Of one entry's headers, and of the padding after the last."""

_BLOCK = tarfile.BLOCKSIZE
_EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_PAX_RECORD = re.compile(rb"([0-9]{1,7}) ([^=]{1,255})=")


def unpack(chunks: Iterable[bytes], target: str | os.PathLike[str], *, outward_links: bool = True) -> None:
    source = _Input(chunks)
    # Read first, so that a call that fails at once leaves no empty target behind.
    entry = _next_entry(source)
    if entry is None:
        source.finish()
    os.makedirs(target, exist_ok=True)
    with closing(LocalFolder(target)) as root:
        unpacker = _Unpacker(root, source, outward_links)
        while entry is not None:
            unpacker.add(entry)
            entry = _next_entry(source)
        source.finish()
        unpacker.finish()


def _refused(what: str) -> RefusedError:
    return RefusedError(f"refused an archive from the sandbox with {what}")


class _Input:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not self._rest:
                chunk = next(self._chunks, None)
                if chunk is None:
                    raise _refused("its end cut off")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield bytes(piece)

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))

    def finish(self) -> None:
        """Reading to the end lets the call's own error, if it has one, be seen."""
        padding = len(self._rest)
        for chunk in self._chunks:
            padding += len(chunk)
            if padding > MAX_HEADER_BYTES:
                raise _refused("data after its end")


def _next_entry(source: _Input) -> tarfile.TarInfo | None:
    extended: dict[bytes, bytes] = {}
    budget = MAX_HEADER_BYTES
    while (block := source.read(_BLOCK)) != bytes(_BLOCK):
        try:
            entry = tarfile.TarInfo.frombuf(block, sys.getfilesystemencoding(), "surrogateescape")
            if entry.type not in _EXTENSIONS:
                entry.name = os.fsdecode(extended.get(b"path", entry.name))
                entry.linkname = os.fsdecode(extended.get(b"linkpath", entry.linkname))
                entry.size = int(extended.get(b"size", entry.size))
        except (tarfile.HeaderError, ValueError) as cause:
            raise _refused(f"a malformed header ({cause})") from None
        if entry.size < 0:
            raise _refused("a negative size")
        if entry.type not in _EXTENSIONS:
            return entry
        budget -= _BLOCK + entry.size
        if budget < 0:
            raise _refused(f"more than {MAX_HEADER_BYTES} bytes of headers for one entry")
        body = source.read(entry.size + -entry.size % _BLOCK)[: entry.size]
        if entry.type == tarfile.XHDTYPE:
            extended.update(_pax_records(body))
        elif entry.type != tarfile.XGLTYPE:
            extended[b"path" if entry.type == tarfile.GNUTYPE_LONGNAME else b"linkpath"] = body.rstrip(b"\0")
    return None


def _pax_records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(body):
        found = _PAX_RECORD.match(body, start)
        if not found or not found.end() < (start := start + int(found[1])) <= len(body):
            raise _refused("a malformed extended header")
        yield found[2], body[found.end() : start - 1]


class _Unpacker:
    def __init__(self, root: LocalFolder, source: _Input, outward_links: bool) -> None:
        self._root = root
        self._outward_links = outward_links
        self._source = source
        # What a hard link may name. A file that was there before may have other names outside the target.
        self._files: set[str] = set()
        # Set last, since a read-only folder takes no files and each new file changes its folder's time.
        self._folders: dict[str, tuple[int, float]] = {}
        self._entries = self._names_bytes = 0

    def add(self, entry: tarfile.TarInfo) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise TooLargeError(f"the sandbox sent more than {MAX_ENTRIES} files")
        if entry.size and entry.type not in _FILES:
            raise _refused(f"data in {entry.name[:200]!r}, which is no regular file")
        names = self._inside(entry.name)
        # The target's own mode is the caller's business.
        if entry.isdev() or (entry.isdir() and not names):
            return
        if not names:
            raise _refused("an entry in the place of the folder itself")
        try:
            self._write(entry, names)
        except NotADirectoryError:
            raise _refused(f"the path {entry.name!r}, which leads through a link or a file") from None

    def finish(self) -> None:
        # Children first, while their parents can still be entered.
        for path in sorted(self._folders, reverse=True):
            self._root.set_folder_attributes(tuple(path.split("/")), *self._folders[path])

    def _write(self, entry: tarfile.TarInfo, names: Names) -> None:
        path = "/".join(names)
        if entry.isdir():
            self._root.make_folder(names)
            self._folders[path] = entry.mode, entry.mtime
        elif entry.type in _FILES:
            self._root.write(names, self._source.pieces(entry.size), entry.mode, entry.mtime)
            self._source.read(-entry.size % _BLOCK)
            self._files.add(path)
        elif entry.issym():
            target = self._checked(entry.linkname)
            # Even a `..` that seems to stay inside can lead out, after another link.
            if self._outward_links or not (target.startswith("/") or ".." in target.split("/")):
                self._files.discard(path)
                self._root.symlink(names, target)
        elif entry.islnk():
            existing = self._inside(entry.linkname)
            if "/".join(existing) not in self._files:
                raise _refused(f"a hard link to {entry.linkname!r}, which it didn't send")
            self._root.hard_link(names, existing)
            self._files.add(path)
        else:
            raise _refused(f"{entry.name!r}, an entry of the kind {entry.type!r}")

    def _checked(self, path: str) -> str:
        size = len(os.fsencode(path))
        self._names_bytes += size
        if size > MAX_PATH_BYTES or self._names_bytes > MAX_NAMES_BYTES:
            raise _refused("names that are too long")
        if not path or "\0" in path:
            raise _refused(f"the name {path!r}")
        return path

    def _inside(self, path: str) -> Names:
        names = tuple(name for name in self._checked(path).split("/") if name not in ("", "."))
        if path.startswith("/") or ".." in names:
            raise _refused(f"the path {path!r}, which leads outside the folder")
        return names
