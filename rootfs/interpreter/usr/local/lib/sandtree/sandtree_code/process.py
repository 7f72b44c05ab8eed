"""The broker's end of a driver."""

import codecs
import fcntl
import json
import os
import re
import select
import signal
import threading
from contextlib import suppress
from typing import Any

from . import languages
from .drivers.channel import unread
from .output import Output
from .request import Refusal, Request
from .waiting import changing

#: A longer event is not parsed.
EVENT_BYTES = 64 << 20
NOT_FOUND = 127
_RESULT = re.compile(rb'{"result": ?{(?P<main>"main": ?true)?')


def _high(descriptor: int) -> int:
    """Moves it above those that a driver is given."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 10)
    finally:
        os.close(descriptor)


def _pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    return _high(reading), _high(writing)


class Process:
    """Its public fields change only inside `changing()`."""

    def __init__(self, language: str, cwd: str, env: dict[str, str]) -> None:
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise Refusal("BAD_WORKING_FOLDER", f"{cwd!r} is no folder that this user can enter")
        self.ready = self.missing = self.stopped = False
        self.clock = True
        self.cells = 0
        self.done: dict[str, Any] | None = None
        #: Negative for a signal.
        self.status: int | None = None
        #: The end of what it printed before it was ready.
        self.complaint = ""
        self._output: Output | None = None
        self._env = env
        self._stdin = _high(os.memfd_create("stdin"))
        (stdout, one), (stderr, two), (three, self._requests) = _pipe(), _pipe(), _pipe()
        (self._events, four), (self._unread_interrupts, self._interrupts) = _pipe(), _pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {stdout: ("stdout", decoder("replace")), stderr: ("stderr", decoder("replace"))}
        self._own = [self._stdin, stdout, stderr, self._requests, self._events]
        self._own += [self._unread_interrupts, self._interrupts]
        given = [self._stdin, one, two, three, four, self._unread_interrupts]
        try:
            self.pid = os.posix_spawn(
                "/usr/bin/env",
                ["env", "--chdir", cwd, *languages.driver(language, env)],
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(given)],
                setsid=True,
                setsigdef=(signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError:
            self._close()
            raise
        finally:
            for descriptor in (one, two, three, four):
                os.close(descriptor)
        threading.Thread(target=self._attend, daemon=True).start()

    def begin(self, request: Request) -> None:
        with changing():
            self.done, self.clock, self._output = None, True, request.output
            self.cells += 1
            if self.status is not None:
                return
            if stale := unread(self._unread_interrupts):
                os.read(self._unread_interrupts, stale)
            os.ftruncate(self._stdin, 0)
            os.pwrite(self._stdin, request.stdin, 0)
            os.lseek(self._stdin, 0, os.SEEK_SET)
            pipe = os.dup(self._requests)
        changes = [name for name in self._env if name not in request.env]
        changes += [f"{name}={value}" for name, value in request.env.items() if self._env.get(name) != value]
        self._env = request.env
        fields = b"\0".join([*map(os.fsencode, changes), b"", request.code, b""])

        def send() -> None:
            with suppress(BrokenPipeError), open(pipe, "wb") as file:
                file.write(fields)

        # A driver that reads nothing must still time out.
        threading.Thread(target=send, daemon=True).start()

    def interrupt(self) -> None:
        with changing():
            if self.status is None:
                os.write(self._interrupts, b"!")
                self._signal(signal.SIGINT)

    def stop(self) -> None:
        with changing():
            if self.status is None:
                self.stopped = True
                self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self.pid, number)

    def _close(self) -> None:
        for descriptor in self._own:
            os.close(descriptor)

    def _attend(self) -> None:
        try:
            self._pump()
        finally:
            # Not yet reaped, so its id is still its own.
            self._signal(signal.SIGKILL)
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with changing():
                self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                self.missing |= not self.ready and self.status == NOT_FOUND
                self._close()

    def _pump(self) -> None:
        """Reads between cells too, so that what runs in the background never blocks."""
        death = os.pidfd_open(self.pid)
        self._own.append(death)
        poller = select.poll()
        for descriptor in (*self._streams, self._events, death):
            poller.register(descriptor, select.POLLIN)
        line = bytearray()
        while True:
            woken = dict(poller.poll())
            # Counted first, so that all that was printed before these events comes before them.
            waiting = unread(self._events)
            self._drain()
            for piece in os.read(self._events, waiting).splitlines(keepends=True) if waiting else ():
                if len(line) < EVENT_BYTES:
                    line += piece
                if piece.endswith(b"\n"):
                    self._handle(line)
                    line.clear()
            if death in woken:
                return
            for descriptor, flags in woken.items():
                if not flags & select.POLLIN:
                    poller.unregister(descriptor)

    def _drain(self, final: bool = False) -> None:
        for descriptor, (stream, decoder) in self._streams.items():
            waiting = unread(descriptor)
            text = decoder.decode(os.read(descriptor, waiting) if waiting else b"", final)
            if output := self._output:
                output.text(stream, text)
            elif not self.ready:
                self.complaint = (self.complaint + text)[-1000:]

    def _handle(self, line: bytearray) -> None:
        output = self._output
        try:
            event = json.loads(line, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            if output and line.strip():
                output.truncated = True
                if len(line) >= EVENT_BYTES and (found := _RESULT.match(line)):
                    output.result({"main": bool(found["main"]), "text": "[this value was too large to show]"})
            return
        match event:
            case {"stdout": str(text)} if output:
                output.text("stdout", text)
            case {"stderr": str(text)} if output:
                output.text("stderr", text)
            case {"result": dict(result)} if output:
                output.result(result)
            case {"done": dict(done)}:
                self._drain(final=True)
                with changing():
                    self.done, self._output = done, None
            case {"clock": bool(clock)}:
                with changing():
                    self.clock = clock
            case {"ready": _} | {"missing": _}:
                with changing():
                    self.ready, self.missing = "ready" in event, "missing" in event
