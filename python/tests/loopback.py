"""Once this is imported, the process's Python code can dial nothing but loopback."""

import sys

DIALLED: list[str] = []
"""What was refused. Telemetry swallows its errors, so a refusal alone would go unseen."""


def refuse_other_hosts(event: str, arguments: tuple) -> None:
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        DIALLED.append(host)
        raise ConnectionRefusedError(f"tests may not dial {host}")


sys.addaudithook(refuse_other_hosts)
