"""Writes a request's events, within the limits that the daemon holds it to."""

import json
import os
import threading
from contextlib import suppress
from typing import Any

LINE_BYTES = 3 << 20
#: Leaves room for the last line below 15 MiB.
CELL_BYTES = 14 << 20
PIECE = 1 << 16


def encode(kind: str, value: object) -> bytes:
    return json.dumps({kind: value}, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[…]\n{text[-most // 2 :]}"


class Output:
    def __init__(self, descriptor: int) -> None:
        self.truncated = False
        self._descriptor: int | None = descriptor
        self._left = CELL_BYTES
        self._lock = threading.Lock()

    def text(self, stream: str, text: str) -> None:
        for start in range(0, len(text), PIECE):
            self._write(encode(stream, text[start : start + PIECE]))

    def result(self, result: dict[str, Any]) -> None:
        while len(line := encode("result", result)) >= LINE_BYTES:
            self.truncated = True
            _shrink(result)
        self._write(line)

    def finish(self, kind: str, value: object) -> None:
        with self._lock:
            self._send(encode(kind, value))
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _write(self, line: bytes) -> None:
        with self._lock:
            self._left -= len(line)
            if self._left < 0:
                self.truncated = True
            else:
                self._send(line)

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
