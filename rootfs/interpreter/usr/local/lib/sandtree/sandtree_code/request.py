"""What a client asks for."""

import json
import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from .output import Output
from .waiting import changing


class Refusal(Exception):
    """`reason` is one of the protocol's."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass
class Request:
    output: Output
    env: dict[str, str]
    verb: str = "run"
    language: str = ""
    context: str = ""
    cwd: str = ""
    timeout: float | None = None
    #: How many seconds on this host are worth one on hardware.
    pace: float = 1
    code: bytes = b""
    stdin: bytes = b""
    interrupted: bool = field(default=False, init=False)

    def watch(self, link: socket.socket) -> None:
        """A client interrupts by sending a byte, or by dying."""

        def wait() -> None:
            with suppress(OSError):
                link.recv(1)
            with changing():
                self.interrupted = True

        threading.Thread(target=wait, daemon=True).start()


def read(link: socket.socket, env_bytes: int, source: int, output: Output) -> Request:
    variables = os.fsdecode(link.recv(env_bytes, socket.MSG_WAITALL) if env_bytes else b"").split("\0")
    env = dict(variable.partition("=")[::2] for variable in variables if variable)
    with open(source, "rb", closefd=False) as file:
        head = json.loads(file.readline())
        code, stdin = file.read(head.get("code_bytes", 0)), file.read()
    if b"\0" in code:
        raise Refusal("INVALID_ARGUMENT", "the code holds a NUL character")
    known = {key: head[key] for key in ("verb", "language", "context", "cwd", "timeout", "pace") if key in head}
    return Request(output, env, code=code, stdin=stdin, **known)
