"""Reads the values of one mapping in a Compose file, and notices the keys that nothing read."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sandtree._data import MAX_DOCUMENT_BYTES
from sandtree.errors import InvalidArgumentError

from . import Argv
from .document import fill_in

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_SECONDS = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "ns": 1e-9}
_TIME = f"{_NUMBER}({'|'.join(_SECONDS)})"


@dataclass
class Variables:
    values: Mapping[str, str]
    left: int = MAX_DOCUMENT_BYTES
    """For the whole file's values, since an alias can repeat one any number of times."""

    def fill_in(self, text: str) -> str:
        filled = fill_in(text, self.values)
        self.left -= len(filled)
        if self.left < 0:
            raise InvalidArgumentError("its values come to over 1 MiB")
        return filled


class Section:
    def __init__(self, value: object, place: str, variables: Variables) -> None:
        if not isinstance(value, dict | None):
            raise InvalidArgumentError(f"{place or 'it'} must be a mapping")
        self.unread: dict[str, Any] = {str(key): one for key, one in (value or {}).items()}
        self._prefix = f"{place}." if place else ""
        self._variables = variables

    def error(self, key: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._prefix}{key} {problem}")

    def finish(self, *harmless: str) -> None:
        left = [key for key, one in self.unread.items() if one not in (None, [], {}, False, "false")]
        if refused := [self._prefix + key for key in left if key not in harmless and not key.startswith("x-")]:
            raise InvalidArgumentError(f"Sandtree does not support {', '.join(refused)}")

    def section(self, key: str) -> "Section":
        return Section(self.unread.pop(key, None), self._prefix + key, self._variables)

    def is_text(self, key: str) -> bool:
        return isinstance(self.unread.get(key), str)

    def text(self, key: str) -> str | None:
        """An empty one counts as none."""
        value = self.unread.pop(key, None)
        return None if value is None else self._text(key, value) or None

    def texts(self, key: str) -> list[str]:
        """A list, or one alone."""
        value = self.unread.pop(key, None)
        return [self._text(key, one) for one in (value if isinstance(value, list) else [value]) if one is not None]

    def flag(self, key: str) -> bool:
        text = (self.text(key) or "false").lower()
        if text not in ("true", "yes", "on", "false", "no", "off"):
            raise self.error(key, f"is true or false, not {text!r}")
        return text in ("true", "yes", "on")

    def number(self, key: str) -> float | None:
        match = self._match(key, f"-1|{_NUMBER}", "a number")
        return float(match[0]) if match else None

    def mebibytes(self, key: str) -> int | None:
        match = self._match(key, f"{_NUMBER} ?(?:([kmgt])i?)?b?", "a size such as 512m or 2g")
        return math.ceil(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") / 2**20) if match else None

    def seconds(self, key: str) -> float | None:
        match = self._match(key, f"0|(?:{_TIME})+", "a time such as 30s or 1m30s")
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TIME, match[0])) if match else None

    def argv(self, key: str) -> Argv | None:
        """A string is split into words, and runs under no shell."""
        if self.unread.get(key) is None:
            return None
        try:
            return tuple(shlex.split(self.text(key) or "") if self.is_text(key) else self.texts(key))
        except ValueError as error:
            raise self.error(key, f"can't be split into words: {error}") from None

    def pairs(self, key: str) -> dict[str, str]:
        """A mapping, or a list of NAME=VALUE. A name alone takes its variable's value, if there is one."""
        if isinstance(self.unread.get(key), dict):
            given = self.section(key).unread.items()
            pairs = {name: None if value is None else self._text(f"{key}.{name}", value) for name, value in given}
        else:
            split = (text.partition("=") for text in self.texts(key))
            pairs = {name: value if sign else None for name, sign, value in split}
        filled = {name: self._variables.values.get(name) if value is None else value for name, value in pairs.items()}
        return {name: value for name, value in filled.items() if value is not None}

    def _text(self, key: str, value: object) -> str:
        if not isinstance(value, str | int | float):
            raise self.error(key, "must be text")
        return self._variables.fill_in(str(value))

    def _match(self, key: str, pattern: str, wanted: str) -> re.Match[str] | None:
        if (text := self.text(key)) is None:
            return None
        if not (match := re.fullmatch(pattern, text.strip().lower(), re.A)):
            raise self.error(key, f"is {wanted}, not {text[:200]!r}")
        return match
