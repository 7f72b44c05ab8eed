"""Where a recipe's build shows when its caller takes no progress: on a terminal's stderr, or else in the log."""

import logging
import shutil
import sys

from sandtree.types import BuildProgress

_log = logging.getLogger("sandtree")


class Display:
    def __init__(self, template: str) -> None:
        self._template = template
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._begun = False
        self._detail_shown = False

    def __call__(self, news: BuildProgress) -> None:
        if not self._begun:
            self._begun = True
            # A warning shows where logging is not set up, so that no program stalls for minutes without a word.
            self._line(
                logging.WARNING, f"Building the template {self._template}. This is done once, and takes minutes."
            )
        if news.step:
            self._line(logging.INFO, _printable(news.step))
        elif self._terminal and (news.detail or news.total_bytes):
            detail = _printable(news.detail) or f"{100 * news.done_bytes // news.total_bytes}%"
            self._write(f"  {detail}"[: shutil.get_terminal_size().columns - 1])
            self._detail_shown = True

    def close(self) -> None:
        if self._detail_shown:
            self._write("")

    def _line(self, level: int, text: str) -> None:
        if self._terminal:
            self._write(f"{text}\n")
        else:
            _log.log(level, "%s", text)

    def _write(self, text: str) -> None:
        """In place of the detail, if one is shown."""
        print("\r\x1b[K" if self._detail_shown else "", text, sep="", end="", file=sys.stderr, flush=True)
        self._detail_shown = False


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
