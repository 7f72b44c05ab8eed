"""Writes a request's events, within the limits that the daemon holds it to."""

import json
import os
import threading
from collections import Counter
from contextlib import suppress
from typing import Any

LINE_BYTES = 3 << 20
#: Leaves room for the main result and the last line below the daemon's 16 MiB.
CELL_BYTES = 12 << 20
#: For each stream, and for the results, so that a flood of one leaves room for the others.
KIND_BYTES = 11 << 20
PIECE = 1 << 16
CUT = "\n[the rest of this output was dropped, since there was too much]\n"


def encode(kind: str, value: object) -> bytes:
    return json.dumps({kind: value}, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[…]\n{text[-most // 2 :]}"


class Output:
    def __init__(self, descriptor: int) -> None:
        self.truncated = False
        #: The streams that have ended with `CUT`.
        self.cut: set[str] = set()
        self._descriptor: int | None = descriptor
        self._used: Counter[str] = Counter()
        #: The last main result, once there is no room for one. It is sent before the end.
        self._held = b""
        self._lock = threading.Lock()

    def text(self, stream: str, text: str) -> None:
        with self._lock:
            for start in range(0, len(text), PIECE):
                if stream in self.cut:
                    return
                if not self._send_if_it_fits(stream, encode(stream, text[start : start + PIECE])):
                    self.truncated = True
                    self.cut.add(stream)
                    self._send(encode(stream, CUT))

    def result(self, result: dict[str, Any]) -> None:
        while len(line := encode("result", result)) >= LINE_BYTES:
            self.truncated = True
            _shrink(result)
        with self._lock:
            if not result.get("main"):
                self.truncated |= not self._send_if_it_fits("result", line)
            elif self._held or not self._send_if_it_fits("result", line):
                self.truncated |= bool(self._held)
                self._held = line

    def finish(self, kind: str, value: object) -> None:
        with self._lock:
            self._send(self._held + encode(kind, value))
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _send_if_it_fits(self, kind: str, line: bytes) -> bool:
        if len(line) > min(KIND_BYTES - self._used[kind], CELL_BYTES - self._used.total()):
            return False
        self._used[kind] += len(line)
        self._send(line)
        return True

    def _send(self, line: bytes) -> None:
        rest = memoryview(line)
        # Nobody may be listening any more.
        with suppress(OSError):
            while rest and self._descriptor is not None:
                rest = rest[os.write(self._descriptor, rest) :]


def _shrink(result: dict[str, Any]) -> None:
    """Cuts or drops the largest form."""
    forms = [(result, key) for key in result if key not in ("formats", "binary")]
    forms += [(result[group], key) for group in ("formats", "binary") for key in result.get(group, ())]
    holder, key = max(forms, key=lambda form: len(encode(form[1], form[0][form[1]])))
    if holder is result and key == "text":
        result[key] = clip(result[key], min(len(result[key]) // 2, LINE_BYTES // 2))
    elif holder is result and key == "table" and (rows := result[key].get("rows")):
        del rows[len(rows) // 2 :]
    else:
        del holder[key]
