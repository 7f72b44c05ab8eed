"""For giving each fork its own random numbers."""

import ctypes
import os
from contextlib import suppress


class HostName:
    """A fork or a new sandbox has a new one, and a rollback keeps the old one."""

    def __init__(self) -> None:
        self._last = os.uname().nodename

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self._last = self._last, os.uname().nodename
        return before != self._last


def reseed_sqlite() -> None:
    """If this process has loaded SQLite. Asked for no bytes, it takes a new seed from the kernel."""
    with suppress(OSError):
        ctypes.CDLL("libsqlite3.so.0", os.RTLD_NOLOAD).sqlite3_randomness(0, None)
