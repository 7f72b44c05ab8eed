# Generated from _async/files.py by scripts/python-generate.sh. Do not edit.
"""A sandbox's files, or a snapshot's."""

import io
import os
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sandtree import _proto as pb
from sandtree._data import MAX_DOWNLOAD_BYTES, MAX_READ_BYTES, Limit, Whole, chunks
from sandtree._local import LocalFolder
from sandtree._pack import folder_size, pack
from sandtree._proto import rpc
from sandtree._unpack import unpack
from sandtree._wire import decode
from sandtree.errors import InvalidArgumentError, ProtocolError
from sandtree.types import FileEvent, FileInfo

from . import runtime
from .connection import Connection

AnyPath = str | os.PathLike[str]
# In the class, `list` is a method.
FileInfos = list[FileInfo]


class Files:
    """File calls on one sandbox or snapshot, as one user. A relative path starts from its default folder."""

    def __init__(self, connection: Connection, sandbox_id: str, user: str = "", *, snapshot: str = "") -> None:
        self._connection = connection
        self._transport = connection.transport
        self._sandbox_id = sandbox_id
        self._snapshot = snapshot
        self._user = user

    def as_user(self, user: str | None) -> "Files":
        """The same calls as another user. None is the sandbox's default."""
        return Files(self._connection, self._sandbox_id, user or "", snapshot=self._snapshot)

    def read(self, path: AnyPath, *, offset: int = 0, length: int | None = None, limit: int = MAX_READ_BYTES) -> bytes:
        """A file, or a range of it. More than `limit` bytes is a TooLargeError."""
        request = pb.ReadFileRequest(file=self._at(path), offset=offset, length=length)

        def attempt() -> bytes:
            counted = Limit(limit)
            with self._transport.stream(rpc.READ_FILE, request) as messages:
                return b"".join([counted.take(message.data) for message in messages])

        return self._connection.repeat(attempt)

    def read_text(self, path: AnyPath, *, encoding: str = "utf-8", errors: str = "strict") -> str:
        """Line ends are left as they are."""
        return (self.read(path)).decode(encoding, errors)

    def stream(
        self, path: AnyPath, *, offset: int = 0, length: int | None = None, limit: int = MAX_DOWNLOAD_BYTES
    ) -> Generator[bytes, None]:
        """A file in pieces. A broken connection is an error, since the file may have changed meanwhile."""
        request, counted = pb.ReadFileRequest(file=self._at(path), offset=offset, length=length), Limit(limit)
        with closing(self._connection.stream_once(rpc.READ_FILE, request)) as messages:
            for message in messages:
                yield counted.take(message.data)

    def write(self, path: AnyPath, data: runtime.Source, *, mode: int | None = None) -> FileInfo:
        """Makes parent folders, follows links, keeps the mode and owner, and lands whole or not at all.

        `data` is text, bytes, a binary file or an iterable of bytes. The last two are never sent a second time.
        """
        size = _known_size(data)
        if isinstance(data, Whole):
            return self._connection.repeat(lambda: self._write(path, chunks(data), mode, size))
        return self._write(path, runtime.blocking_chunks(data), mode, size)

    def stat(self, path: AnyPath, *, follow_links: bool = False) -> FileInfo:
        request = pb.StatFileRequest(file=self._at(path), follow_links=follow_links)
        return decode(FileInfo, (self._connection.call(rpc.STAT_FILE, request)).info)

    def exists(self, path: AnyPath) -> bool:
        """A link exists even if its target doesn't."""
        try:
            self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def list(self, path: AnyPath = ".") -> FileInfos:
        """One folder's entries, sorted by name. The guest chose their paths."""
        request = pb.ListFolderRequest(folder=self._at(path))
        entries = self._connection.pages(rpc.LIST_FOLDER, request, lambda page: page.entries)
        return [decode(FileInfo, entry) for entry in entries]

    def make_folder(self, path: AnyPath, *, mode: int | None = None) -> FileInfo:
        """Makes parent folders too. A folder that exists is no error."""
        request = pb.MakeFolderRequest(folder=self._at(path), mode=mode)
        return decode(FileInfo, (self._connection.call(rpc.MAKE_FOLDER, request)).info)

    def move(self, path: AnyPath, destination: AnyPath) -> FileInfo:
        """Replaces a file at the destination."""
        request = pb.MoveFileRequest(file=self._at(path), destination=os.fspath(destination))
        return decode(FileInfo, (self._connection.call_once(rpc.MOVE_FILE, request)).info)

    def remove(self, path: AnyPath, *, recursive: bool = False, expected_sha256: str | None = None) -> None:
        """With `expected_sha256`, a file that has another hash or is open for writing becomes `NAME.conflict-N`."""
        request = pb.RemoveFileRequest(file=self._at(path), recursive=recursive, expected_sha256=expected_sha256)
        self._connection.call_once(rpc.REMOVE_FILE, request)

    def set_attributes(self, path: AnyPath, *, mode: int | None = None, owner: str | None = None) -> FileInfo:
        """`owner` is USER, USER:GROUP or :GROUP, by name or number."""
        request = pb.SetFileAttributesRequest(file=self._at(path), mode=mode, owner=owner)
        return decode(FileInfo, (self._connection.call(rpc.SET_FILE_ATTRIBUTES, request)).info)

    def upload(self, local: AnyPath, path: AnyPath) -> FileInfo:
        """Copies a local file in, with its permission bits."""
        found = runtime.blocking(lambda: os.stat(local))
        mode, size = found.st_mode, found.st_size
        if not stat.S_ISREG(mode):
            raise InvalidArgumentError(f"{os.fspath(local)} is not a regular file; for a folder, use upload_folder")
        return self._connection.repeat(lambda: self._write(path, file_chunks(local), mode & 0o777, size))

    def download(self, path: AnyPath, local: AnyPath, *, limit: int = MAX_DOWNLOAD_BYTES) -> FileInfo:
        """Copies a file out, with its permission bits and time, into a folder that exists.

        It lands whole or not at all, and replaces a link at `local` without following it.
        """
        target = Path(local)
        info = self.stat(path, follow_links=True)

        def save(messages: Iterator[pb.ReadFileResponse]) -> None:
            land(target, _limited(messages, limit), info.mode, info.modify_time.timestamp())

        request = pb.ReadFileRequest(file=self._at(path))
        self._connection.repeat(lambda: self._transport.download(rpc.READ_FILE, request, save))
        return info

    def upload_folder(self, local: AnyPath, path: AnyPath) -> None:
        """Copies a local folder's contents into `path`, which is made if need be, keeping links, modes and times."""
        runtime.blocking(lambda: os.scandir(local).close())
        size = runtime.blocking(lambda: folder_size(Path(local)))
        self._connection.repeat(lambda: self._upload_archive(chunks(pack(Path(local))), path, size))

    def upload_archive(self, archive: runtime.Source, path: AnyPath, *, keep_owners: bool = False) -> None:
        """Unpacks an uncompressed tar archive into `path`. Root can `keep_owners`, which go by their ids."""
        self._upload_archive(runtime.blocking_chunks(archive), path, _known_size(archive), keep_owners)

    def download_folder(
        self, path: AnyPath, local: AnyPath, *, limit: int = MAX_DOWNLOAD_BYTES, outward_links: bool = True
    ) -> None:
        """Copies a folder's contents into `local`, which is made if need be, keeping links, modes and times.

        Whatever the guest sends, nothing outside `local` is touched, and no setuid bit or device is made. Links can
        point anywhere; without `outward_links`, those that are absolute or have a `..` are left out. Each file lands
        whole; after an error, the files before it stay.
        """

        def save(messages: Iterator[pb.DownloadFolderResponse]) -> None:
            unpack(_limited(messages, limit), local, outward_links=outward_links)

        request = pb.DownloadFolderRequest(folder=self._at(path))
        self._connection.repeat(lambda: self._transport.download(rpc.DOWNLOAD_FOLDER, request, save))

    def download_archive(self, path: AnyPath, *, limit: int = MAX_DOWNLOAD_BYTES) -> Generator[bytes, None]:
        """A folder's contents as a tar archive, in pieces. The guest wrote it: treat it as hostile."""
        request, counted = pb.DownloadFolderRequest(folder=self._at(path)), Limit(limit)
        with closing(self._connection.stream_once(rpc.DOWNLOAD_FOLDER, request)) as messages:
            for message in messages:
                yield counted.take(message.data)

    @contextmanager
    def watch(self, path: AnyPath, *, recursive: bool = False) -> Iterator[Iterator[FileEvent]]:
        """Gives a folder's changes from the start of the block. A broken connection is an error: events were lost."""
        request = pb.WatchFolderRequest(folder=self._at(path), recursive=recursive)
        with ExitStack() as calls:

            def attempt() -> Iterator[pb.WatchFolderResponse]:
                messages = calls.enter_context(self._transport.stream(rpc.WATCH_FOLDER, request))
                if next(messages, None) is None:
                    raise ProtocolError("the daemon didn't say that the watch was in place")
                return messages

            opened = self._connection.repeat(attempt)
            yield (decode(FileEvent, event) for message in opened for event in message.events)

    def _at(self, path: AnyPath) -> pb.FileRef:
        return pb.FileRef(sandbox_id=self._sandbox_id, snapshot=self._snapshot, path=os.fspath(path), user=self._user)

    def _write(self, path: AnyPath, pieces: Iterable[bytes], mode: int | None, size: int) -> FileInfo:
        header = pb.WriteFileHeader(file=self._at(path), mode=mode, expected_bytes=size)

        def requests() -> Iterator[pb.WriteFileRequest]:
            yield pb.WriteFileRequest(header=header)
            total = 0
            for piece in pieces:
                total += len(piece)
                yield pb.WriteFileRequest(data=piece)
            yield pb.WriteFileRequest(total_bytes=total)

        return decode(FileInfo, (self._transport.upload(rpc.WRITE_FILE, requests())).info)

    def _upload_archive(self, pieces: Iterable[bytes], path: AnyPath, size: int, keep_owners: bool = False) -> None:
        folder = self._at(path)

        def requests() -> Iterator[pb.UploadFolderRequest]:
            yield pb.UploadFolderRequest(folder=folder, keep_owners=keep_owners, expected_bytes=size)
            total = 0
            for piece in pieces:
                total += len(piece)
                yield pb.UploadFolderRequest(data=piece)
            yield pb.UploadFolderRequest(total_bytes=total)

        self._transport.upload(rpc.UPLOAD_FOLDER, requests())


def land(target: Path, pieces: Iterable[bytes], mode: int, modified: float) -> None:
    # Landing is a rename, which would put a file in the place of /dev/null.
    if target.exists() and not target.is_file() and not target.is_symlink():
        raise InvalidArgumentError(f"{target} is not a regular file, so it isn't replaced")
    with closing(LocalFolder(target.parent)) as folder:
        folder.write((target.name,), pieces, mode, modified)


def file_chunks(path: AnyPath) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from chunks(file)


def _known_size(source: runtime.Source) -> int:
    """At least this many bytes will be sent. It is zero for a stream of unknown length."""
    if isinstance(source, Whole):
        return len(source) if isinstance(source, str) else memoryview(source).nbytes
    if isinstance(source, io.BytesIO):
        return max(0, source.getbuffer().nbytes - source.tell())
    # Other readers, such as gzip's, may give the number of a file that has another size.
    raw = getattr(source, "raw", source)
    if isinstance(source, io.IOBase) and isinstance(raw, io.FileIO) and raw.seekable():
        return max(0, os.fstat(raw.fileno()).st_size - source.tell())
    return 0


def _limited(messages: Iterator[pb.ReadFileResponse | pb.DownloadFolderResponse], limit: int) -> Iterator[bytes]:
    counted = Limit(limit)
    return (counted.take(message.data) for message in messages)
