"""One lock and one condition for all the broker's state."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TICK = 0.5
_changed = threading.Condition()


@contextmanager
def changing() -> Iterator[None]:
    with _changed:
        try:
            yield
        finally:
            _changed.notify_all()


class Budget:
    """Seconds in which the sandbox runs. After a pause or a restore the clock may jump, and that is not counted."""

    def __init__(self, seconds: float | None) -> None:
        self.left = math.inf if seconds is None else seconds

    def wait(self, until: Callable[[], object]) -> bool:
        """False if it ran out first."""
        with _changed:
            while not until():
                if self.left <= 0:
                    return False
                before = time.monotonic()
                _changed.wait(None if self.left == math.inf else min(self.left, TICK))
                self.left -= min(time.monotonic() - before, 4 * TICK)
        return True
