"""What several test files need."""

import asyncio
import json
import os
import socket
import tarfile
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import urlsplit

from sandtree import AsyncClient, Sandbox

T = TypeVar("T")

REPOSITORY = Path(__file__).resolve().parents[2]


def with_async_client(call: Callable[[AsyncClient], Awaitable[T]]) -> T:
    async def run() -> T:
        async with AsyncClient() as client:
            return await call(client)

    return asyncio.run(run())


def eventually(probe: Callable[[], T], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found


def commands_with(box: Sandbox, marker: str) -> list[str]:
    """How each command that has the marker in its arguments stands."""
    found = [command for command in box.commands() if marker in " ".join(command.spec.argv)]
    return [command.result.reason if command.result else "running" for command in found]


def token() -> str:
    return json.loads((Path(os.environ["SANDTREE_HOME"]) / "client.json").read_text())["token"]


def entry(name, kind=tarfile.REGTYPE, data=b"", *, format=tarfile.GNU_FORMAT, **fields) -> bytes:
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


END = bytes(1024)


class Relay:
    """A Unix socket that leads to the daemon, and that can lose answers and cut connections."""

    def __init__(self, daemon_url: str) -> None:
        self._daemon = urlsplit(daemon_url)
        self._folder = tempfile.TemporaryDirectory(prefix="relay %41?")
        self.url = f"unix://{self._folder.name}/socket"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.url.removeprefix("unix://"))
        self._listener.listen()
        self._sockets: list[socket.socket] = []
        self._muted: list[socket.socket] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._listener.close()
        for one in self._sockets:
            one.close()
        self._folder.cleanup()

    def lose_answers(self) -> None:
        """On the connections that there are now."""
        self._muted = self._sockets[::2]

    def cut(self) -> None:
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._daemon.scheme == "unix":
                    far = socket.socket(socket.AF_UNIX)
                    far.connect(self._daemon.path)
                else:
                    far = socket.create_connection((self._daemon.hostname, self._daemon.port))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if sink not in self._muted:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
