"""Answers a build's questions about its source. The daemon gets nothing from outside that folder or file."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from google.protobuf.timestamp_pb2 import Timestamp

from sandtree import _proto as pb
from sandtree._data import CHUNK_BYTES

Question = pb.ListSource | pb.ReadSource

# With the longest names, these fit in one message.
_ENTRIES = 100
_KINDS = {stat.S_IFREG: "FILE_KIND_FILE", stat.S_IFDIR: "FILE_KIND_FOLDER", stat.S_IFLNK: "FILE_KIND_LINK"}


class Answers:
    """The caller's side of one build: its spec, and then an answer to each question in turn."""

    def __init__(self, spec: pb.BuildSpec, root: str | None) -> None:
        self._spec = spec
        self._root = root
        self._questions: SimpleQueue[Question | None] = SimpleQueue()

    def __iter__(self) -> Iterator[pb.BuildTemplateRequest]:
        """It blocks until `close`."""
        yield pb.BuildTemplateRequest(spec=self._spec)
        while (question := self._questions.get()) is not None:
            for reply in answer(self._root, question):
                yield pb.BuildTemplateRequest(reply=reply)

    def ask(self, question: Question) -> None:
        self._questions.put(question)

    def close(self) -> None:
        self._questions.put(None)


def answer(root: str | None, question: Question) -> Iterator[pb.SourceReply]:
    if root is None:
        yield pb.SourceReply(last=True, error="the build has no source")
        return
    if isinstance(question, pb.ListSource):
        parts = ((path, _list(root, path)) for path in question.paths)
    else:
        parts = ((wanted.path, _read(root, wanted)) for wanted in question.ranges)
    for path, replies in parts:
        try:
            yield from replies
        except (OSError, ValueError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
            yield pb.SourceReply(last=True, error=f"can't read {os.path.join(root, path)!r}: {cause}")
            return
    yield pb.SourceReply(last=True)


@contextmanager
def _open(root: str, path: str) -> Iterator[int]:
    """Walks one name at a time from an open descriptor, so that even a link made meanwhile leads nowhere."""
    names = path.split("/") if path else []
    if any(name in ("", ".", "..") for name in names):
        raise OSError("it lies outside the build's source")
    # Opening a pipe could wait for ever.
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
    # The caller chose the root, so links in its path are followed.
    opened = os.open(root, flags)
    try:
        for name in names:
            mode = os.stat(name, dir_fd=opened, follow_symlinks=False).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise OSError(f"{name!r} is a link, or is neither a file nor a folder")
            parent, opened = opened, os.open(name, flags | os.O_NOFOLLOW, dir_fd=opened)
            os.close(parent)
        yield opened
    finally:
        os.close(opened)


def _describe(path: str, found: os.stat_result, link_target: str = "") -> pb.SourceEntry:
    try:
        (path + link_target).encode()
    except UnicodeEncodeError:
        raise OSError(f"the name or the link target of {path!r} is not UTF-8") from None
    return pb.SourceEntry(
        path=path,
        kind=_KINDS.get(stat.S_IFMT(found.st_mode), "FILE_KIND_OTHER"),
        size=found.st_size,
        mode=stat.S_IMODE(found.st_mode),
        modify_time=Timestamp(seconds=found.st_mtime_ns // 10**9),
        link_target=link_target,
    )


def _list(root: str, path: str) -> Iterator[pb.SourceReply]:
    with _open(root, path) as opened:
        if not path and not stat.S_ISDIR((found := os.fstat(opened)).st_mode):
            yield pb.SourceReply(entries=[_describe("", found)])
            return
        entries = []
        with os.scandir(opened) as folder:
            for entry in folder:
                target = os.readlink(entry.name, dir_fd=opened) if entry.is_symlink() else ""
                entries.append(_describe(os.path.join(path, entry.name), entry.stat(follow_symlinks=False), target))
                if len(entries) == _ENTRIES:
                    yield pb.SourceReply(entries=entries)
                    entries = []
        yield pb.SourceReply(entries=entries)


def _read(root: str, wanted: pb.SourceRange) -> Iterator[pb.SourceReply]:
    with _open(root, wanted.path) as opened:
        if not stat.S_ISREG(os.fstat(opened).st_mode):
            raise OSError("it is not a regular file")
        at, end = wanted.offset, wanted.offset + wanted.length
        while at < end:
            data = os.pread(opened, min(end - at, CHUNK_BYTES), at)
            if not data:
                raise OSError("it is shorter than it should be")
            at += len(data)
            yield pb.SourceReply(data=data)
