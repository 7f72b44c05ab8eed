"""SQL in one session of the sandbox's PostgreSQL server."""

import importlib.util
import signal
import subprocess
import sys

from . import channel


def main() -> None:
    if not importlib.util.find_spec("psycopg"):
        channel.emit("missing", {})
        return
    from .postgres_session import Session, SessionLostError, server_answers

    signal.signal(signal.SIGINT, lambda *_: None)
    if not server_answers():
        # A session of its own keeps the context's signals from it.
        start = ["sudo", "-n", "service", "postgresql", "start"]
        subprocess.run(start, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
    session = None
    try:
        Session().close()
        for request in channel.requests():
            request.apply_env()
            # No sooner: a session in the template's snapshot would give every sandbox the same random numbers.
            session = session or Session()
            channel.done(session.run(request.code))
    except SessionLostError as error:
        sys.exit(f"no session with PostgreSQL: {error}")
