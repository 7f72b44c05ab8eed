"""A local folder that can be written under names which a guest chose."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

Names = tuple[str, ...]
"""A path inside the folder. No name is empty, `.` or `..`, or has a slash."""


class LocalFolder:
    """A folder that no path leads out of.

    Paths are walked one name at a time from an open descriptor, without following any link. Files are replaced, never
    opened for writing, so a hard link to a file outside is harmless too. Modes lose setuid, setgid and sticky.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # The caller chose this path, so links in it are followed.
        self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self._root)

    def make_folder(self, names: Names) -> None:
        with self._walk(names):
            pass

    def set_folder_attributes(self, names: Names, mode: int, modified: float) -> None:
        with self._walk(names) as folder:
            _set_attributes(folder, mode, modified)

    def write(self, names: Names, chunks: Iterable[bytes], mode: int, modified: float) -> None:
        """The file lands whole or not at all."""
        with self._replacing(names) as (folder, temporary):
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(descriptor, "wb") as file:
                file.writelines(chunks)
                file.flush()
                _set_attributes(descriptor, mode, modified)

    def symlink(self, names: Names, target: str) -> None:
        with self._replacing(names) as (folder, temporary):
            os.symlink(target, temporary, dir_fd=folder)

    def hard_link(self, names: Names, existing: Names) -> None:
        with self._walk(existing[:-1]) as source, self._replacing(names) as (folder, temporary):
            os.link(existing[-1], temporary, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

    @contextmanager
    def _replacing(self, names: Names) -> Iterator[tuple[int, str]]:
        temporary = f".sandtree-part-{secrets.token_hex(8)}"
        with self._walk(names[:-1]) as folder:
            try:
                yield folder, temporary
                os.rename(temporary, names[-1], src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                # Also after a rename onto another name of the same file, which leaves both names.
                with suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=folder)

    @contextmanager
    def _walk(self, names: Names) -> Iterator[int]:
        folder = os.dup(self._root)
        try:
            for name in names:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                parent, folder = folder, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)


def _set_attributes(descriptor: int, mode: int, modified: float) -> None:
    with suppress(OverflowError):
        os.utime(descriptor, (modified, modified))
    os.fchmod(descriptor, mode & 0o777)
