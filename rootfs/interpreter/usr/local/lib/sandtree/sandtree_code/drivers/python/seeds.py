"""Gives each fork its own random numbers. A fork has a new host name, and a rollback keeps the old one."""

import functools
import os
import random
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_lock = threading.Lock()
_host = os.uname().nodename
#: How to reseed each generator that the code has not seeded.
_unseeded: dict[str, Callable[[], None]] = {}


def watch() -> None:
    _adopt(random, "setstate")
    with suppress(ImportError):
        import numpy.random

        _adopt(numpy.random, "set_state")
    threading.Thread(target=_follow_host_name, name="sandtree-seeds", daemon=True).start()


def check() -> None:
    global _host
    with _lock:
        if _host != (now := os.uname().nodename):
            _host = now
            for reseed in list(_unseeded.values()):
                reseed()


def _adopt(module: Any, restore: str) -> None:
    reseed = _unseeded[module.__name__] = module.seed

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def seed(*arguments: Any, **options: Any) -> None:
            if [*arguments, *options.values(), None][0] is None:
                _unseeded[module.__name__] = reseed
            else:
                _unseeded.pop(module.__name__, None)
            original(*arguments, **options)

        return seed

    for name in ("seed", restore):
        setattr(module, name, noting(getattr(module, name)))


def _follow_host_name() -> None:
    """For a cell or a thread that is running when the snapshot is taken."""
    with open("/proc/sys/kernel/hostname", "rb") as file:
        poller = select.poll()
        poller.register(file, select.POLLPRI)
        while all(not flags & select.POLLNVAL for _, flags in poller.poll()):
            check()
