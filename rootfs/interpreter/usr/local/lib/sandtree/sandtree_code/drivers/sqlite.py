"""SQL, in a database in memory for each context."""

import re
import signal
import sqlite3
from collections.abc import Iterator

from . import channel, forks, tables

BLANK = re.compile(r"(?:\s+|;|--[^\n]*|/\*.*?(?:\*/|\Z))*", re.DOTALL)
#: Quoted text and comments are passed over, so only a trigger's body has semicolons that end nothing.
TOKEN = re.compile(r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|--[^\n]*|/\*.*?(?:\*/|\Z)|;""", re.DOTALL)
STEPS_BETWEEN_CHECKS = 10_000


def statements(code: str) -> Iterator[tuple[int, str]]:
    """Each with its line."""
    start, line = 0, 1
    ends = (token.end() for token in TOKEN.finditer(code) if token[0] == ";")
    for end in (*ends, len(code)):
        text = code[start:end]
        if end == len(code) or sqlite3.complete_statement(text):
            blank = BLANK.match(text)
            skipped = blank.end() if blank else 0
            if skipped < len(text):
                yield line + text.count("\n", 0, skipped), text[skipped:]
            start, line = end, line + text.count("\n")


def run(database: sqlite3.Connection, code: str) -> dict[str, object] | None:
    found = list(statements(code))
    for number, (line, statement) in enumerate(found, 1):
        try:
            if channel.interrupted():
                raise sqlite3.OperationalError("interrupted")
            rows = database.execute(statement)
            if rows.description:
                columns = [column[0] for column in rows.description]
                channel.emit("result", tables.query_result(columns, rows, main=number == len(found)))
        except sqlite3.Error as error:
            name = type(error).__name__
            return {"name": name, "message": str(error), "line": line, "traceback": f"{statement}\n{name}: {error}"}
    return None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.text_factory = lambda data: data.decode(errors="replace")
    database.set_progress_handler(channel.interrupted, STEPS_BETWEEN_CHECKS)
    host = forks.HostName()
    for request in channel.requests():
        if host.has_changed():
            forks.reseed_sqlite()
        channel.done(run(database, request.code))
