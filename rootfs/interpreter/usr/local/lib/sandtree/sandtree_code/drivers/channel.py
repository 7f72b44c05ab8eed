"""A driver's end of its pipes to the broker."""

import fcntl
import json
import os
import sys
import termios
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

REQUESTS, EVENTS, INTERRUPTS = 3, 4, 5
_emitting = threading.RLock()


@dataclass
class Request:
    #: What has changed since the last cell. `None` unsets.
    env: dict[str, str | None]
    code: str

    def apply_env(self) -> None:
        for name, value in self.env.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def requests() -> Iterator[Request]:
    """Says that the driver is ready, and ends when the broker does."""
    for descriptor in (REQUESTS, EVENTS, INTERRUPTS):
        os.set_inheritable(descriptor, False)
    emit("ready", {})
    fields = _fields()
    env: dict[str, str | None] = {}
    for field in fields:
        if field:
            name, is_set, value = field.partition("=")
            env[name] = value if is_set else None
        else:
            yield Request(env, next(fields, ""))
            env = {}


def _fields() -> Iterator[str]:
    rest = b""
    while data := os.read(REQUESTS, 1 << 16):
        *whole, rest = (rest + data).split(b"\0")
        yield from map(os.fsdecode, whole)


def unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def interrupted() -> bool:
    """Whether the cell has been interrupted since the last call. The broker takes back what a cell left unread."""
    waiting = unread(INTERRUPTS)
    return bool(waiting and os.read(INTERRUPTS, waiting))


def emit(kind: str, value: object) -> None:
    # The first line feed ends an event that an interrupt cut short.
    data = memoryview(b"\n" + json.dumps({kind: value}).encode() + b"\n")
    with _emitting:
        while data:
            data = data[os.write(EVENTS, data) :]
        # Or what the code prints next could overtake it.
        while kind == "result" and unread(EVENTS):
            time.sleep(0.001)


def done(error: Mapping[str, object] | None = None, exit_code: int | None = None) -> None:
    emit("done", {"error": error, "exit_code": exit_code})
