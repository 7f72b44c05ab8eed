"""A connection to PostgreSQL. It uses libpq's own calls, which give rows in pieces and values as psql shows them."""

import contextlib
import os
import random
import re
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat

import psycopg
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, PGconn, Ping, TransactionStatus
from psycopg.pq.abc import PGresult

from . import channel, forks, tables
from .postgres_script import statements

#: Rows come faster in chunks than one at a time. That takes psycopg 3.2 and libpq 17, which Ubuntu 24.04 lacks.
HAS_CHUNKS = hasattr(ExecStatus, "TUPLES_CHUNK") and psycopg.pq.version() >= 170000
ROWS = (ExecStatus.TUPLES_CHUNK if HAS_CHUNKS else ExecStatus.SINGLE_TUPLE, ExecStatus.TUPLES_OK)
#: The server passes over a cancel that comes before the statement has begun, so it is sent again.
CANCEL_AGAIN_SECONDS = 0.5
CONNECT_SECONDS = 50
SEEDING = re.compile(r"\bsetseed\s*\(|\bset\s+(?:session\s+|local\s+)?seed\b", re.IGNORECASE)


class SessionLostError(Exception):
    pass


class StatementError(Exception):
    def __init__(self, result: PGresult) -> None:
        def field(name: DiagnosticField) -> str:
            return (result.error_field(name) or b"").decode(errors="replace")

        try:
            self.name = psycopg.errors.lookup(field(DiagnosticField.SQLSTATE)).__name__
        except KeyError:
            self.name = "DatabaseError"
        self.text = result.error_message.decode(errors="replace")
        self.message = field(DiagnosticField.MESSAGE_PRIMARY) or self.text
        #: In characters from the statement's start.
        self.offset = int(field(DiagnosticField.STATEMENT_POSITION) or 1) - 1


class Numeric(float):
    """A number in a table, which keeps all its digits in the table's text."""

    def __init__(self, digits: bytes) -> None:
        self.digits = digits.decode()

    def __str__(self) -> str:
        return self.digits


def numeric(digits: bytes) -> object:
    if not digits.lstrip(b"-").isdigit():
        return Numeric(digits)
    return int(digits) if len(digits) <= 20 else digits.decode()


def text(data: bytes) -> str:
    return data.decode(errors="replace")


READERS: dict[int, Callable[[bytes], object]] = {
    psycopg.postgres.types[name].oid: reader
    for names, reader in (
        (["bool"], lambda data: data == b"t"),
        (["int2", "int4", "int8", "oid"], int),
        (["float4", "float8"], float),
        (["numeric"], numeric),
    )
    for name in names
}


def server_answers() -> bool:
    return bool(PGconn.ping(b"") != Ping.NO_RESPONSE)


class Session:
    def __init__(self) -> None:
        deadline = time.monotonic() + CONNECT_SECONDS
        # It is starting.
        while PGconn.ping(b"") == Ping.REJECT and time.monotonic() < deadline:
            time.sleep(0.1)
        self.connection = PGconn.connect(b"client_encoding=UTF8 fallback_application_name=sandtree")
        if self.connection.status != ConnStatus.OK:
            raise SessionLostError(text(self.connection.error_message).strip())
        self.connection.notice_handler = lambda notice: channel.emit("stderr", text(notice.error_message))
        self.interrupted = False
        self.next_cancel = 0.0
        self.host = forks.HostName()
        self.seeded = False

    def close(self) -> None:
        self.connection.finish()

    def run(self, code: str) -> dict[str, object] | None:
        """Stops at the first error, and gives it."""
        self.interrupted = False
        found = list(statements(code))
        for number, (start, statement) in enumerate(found, 1):
            if self.interrupted or channel.interrupted():
                return {"name": "QueryCanceled", "line": code.count("\n", 0, start) + 1}
            try:
                self.reseed_in_fork()
                self.seeded |= bool(SEEDING.search(statement))
                self.execute(statement, main=number == len(found))
            except StatementError as error:
                line = code.count("\n", 0, start + error.offset) + 1
                return {"name": error.name, "message": error.message, "line": line, "traceback": error.text}
            except psycopg.OperationalError as error:
                raise SessionLostError(str(error).strip()) from None
        return None

    def reseed_in_fork(self) -> None:
        """A transaction that has failed takes no statement, so then it is done after that has ended."""
        if (
            self.connection.transaction_status != TransactionStatus.INERROR
            and self.host.has_changed()
            and not self.seeded
        ):
            # Unlike `setseed`, this does not count as a transaction's first query.
            self.connection.exec_(f"SET seed TO {random.SystemRandom().uniform(-1, 1):.17f}".encode())

    def execute(self, statement: str, main: bool) -> None:
        self.connection.send_query(os.fsencode(statement))
        if HAS_CHUNKS:
            self.connection.set_chunked_rows_mode(tables.ROWS)
        else:
            self.connection.set_single_row_mode()
        results = self.results()
        for result in results:
            if result.status in ROWS:
                columns = [text(result.fname(column) or b"") for column in range(result.nfields)]
                channel.emit("result", tables.query_result(columns, all_rows(chain([result], results)), main))
            elif result.status == ExecStatus.COPY_IN:
                self.copy_in()
            elif result.status == ExecStatus.COPY_OUT:
                self.copy_out()

    def results(self) -> Iterator[PGresult]:
        """An error is raised only after the last, when the connection is free again."""
        failure = None
        while True:
            while self.connection.is_busy():
                self.receive()
            result = self.connection.get_result()
            if result is None:
                break
            if result.status != ExecStatus.FATAL_ERROR:
                yield result
            elif result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) == b"FATAL":
                raise SessionLostError(StatementError(result).message)
            else:
                failure = failure or StatementError(result)
        if failure:
            raise failure

    def receive(self) -> None:
        watched = [self.connection.socket, channel.INTERRUPTS]
        select.select(watched, [], [], CANCEL_AGAIN_SECONDS if self.interrupted else None)
        self.interrupted = channel.interrupted() or self.interrupted
        if self.interrupted and time.monotonic() >= self.next_cancel:
            with contextlib.suppress(psycopg.OperationalError):
                self.connection.get_cancel().cancel()
            self.next_cancel = time.monotonic() + CANCEL_AGAIN_SECONDS
        self.connection.consume_input()

    def copy_in(self) -> None:
        while data := os.read(0, 1 << 16):
            self.connection.put_copy_data(data)
        self.connection.put_copy_end()

    def copy_out(self) -> None:
        while (row := self.connection.get_copy_data(1))[0] >= 0:
            if row[0]:
                sys.stdout.buffer.write(row[1])
            else:
                self.receive()
        sys.stdout.buffer.flush()


def all_rows(pieces: Iterable[PGresult]) -> Iterator[Sequence[object]]:
    """Those that no table would keep are empty, as they are only counted."""
    count = 0
    for piece in pieces:
        yield from rows(piece) if count < tables.ROWS else repeat((), piece.ntuples)
        count += piece.ntuples


def rows(result: PGresult) -> Iterator[list[object]]:
    readers = [READERS.get(result.ftype(column), text) for column in range(min(result.nfields, tables.COLUMNS))]
    for row in range(result.ntuples):
        values = (result.get_value(row, column) for column in range(len(readers)))
        yield [None if data is None else read(data) for read, data in zip(readers, values, strict=True)]
