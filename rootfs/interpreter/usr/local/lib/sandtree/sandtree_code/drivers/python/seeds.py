"""Gives each fork its own random numbers, from every generator that the code has not seeded."""

import functools
import os
import random
import select
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import forks

_lock = threading.Lock()
_host = forks.HostName()
#: How to reseed the global generators of `random` and numpy, by module.
_globals: dict[str, Callable[[], None]] = {}
#: Instances of `random.Random`, by id, since a subclass may not be hashable.
_instances: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
_seed_instance = random.Random.seed
#: The bit generators that `default_rng()` made, by id. numpy allows no weak references to them.
_bits: dict[int, Any] = {}
_most_bits = 64


def watch() -> None:
    _watch_global(random, "setstate")
    _watch_instances()
    with suppress(ImportError):
        import numpy.random

        _watch_global(numpy.random, "set_state")
        _watch_default_rng(numpy.random)
    threading.Thread(target=_follow_host_name, name="sandtree-seeds", daemon=True).start()


def check() -> None:
    with _lock:
        if not _host.has_changed():
            return
        for reseed in list(_globals.values()):
            reseed()
        for reference in _instances.valuerefs():
            if (instance := reference()) is not None:
                _seed_instance(instance)
        for bits in list(_bits.values()):
            # Setting the state would leave the seed sequence, from which `spawn` makes more generators.
            bits.__init__()
        forks.reseed_sqlite()
        if ssl := sys.modules.get("_ssl"):
            ssl.RAND_add(os.urandom(32), 32)


def _has_no_seed(*arguments: object, **options: object) -> bool:
    return [*arguments, *options.values(), None][0] is None


def _follow(owner: object, name: str, note: Callable[..., None]) -> None:
    """Has `note` called with the arguments of each call of that function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def noting(*arguments: Any, **options: Any) -> None:
        note(*arguments, **options)
        original(*arguments, **options)

    setattr(owner, name, noting)


def _watch_global(module: Any, restore: str) -> None:
    reseed = _globals[module.__name__] = module.seed

    def note(*arguments: object, **options: object) -> None:
        if _has_no_seed(*arguments, **options):
            _globals[module.__name__] = reseed
        else:
            _globals.pop(module.__name__, None)

    for name in ("seed", restore):
        _follow(module, name, note)


def _watch_instances() -> None:
    def note(instance: random.Random, /, *arguments: object, **options: object) -> None:
        if _has_no_seed(*arguments, **options):
            _instances[id(instance)] = instance
        else:
            _instances.pop(id(instance), None)

    for name in ("seed", "setstate"):
        _follow(random.Random, name, note)


def _watch_default_rng(module: Any) -> None:
    original = module.default_rng

    @functools.wraps(original)
    def default_rng(seed: object = None) -> Any:
        made = original(seed)
        if seed is None:
            _keep(made.bit_generator)
        return made

    # Or it could not be pickled.
    default_rng.__module__ = module.__name__
    module.default_rng = default_rng


def _keep(bits: object) -> None:
    """Lets go of those that nothing else refers to, whenever their number has doubled."""
    global _most_bits
    _bits[id(bits)] = bits
    if len(_bits) > _most_bits:
        for key in list(_bits):
            # One reference is the dictionary's, and one the argument.
            if sys.getrefcount(_bits.get(key)) <= 2:
                _bits.pop(key, None)
        _most_bits = max(64, 2 * len(_bits))


def _follow_host_name() -> None:
    """For a cell or a thread that is running when the snapshot is taken."""
    with open("/proc/sys/kernel/hostname", "rb") as file:
        poller = select.poll()
        poller.register(file, select.POLLPRI)
        while all(not flags & select.POLLNVAL for _, flags in poller.poll()):
            check()
