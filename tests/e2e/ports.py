"""The servers that ports.rs runs in a sandbox."""

import base64
import hashlib
import socket
import threading
from collections.abc import Callable


def echo(peer: socket.socket) -> None:
    while data := peer.recv(65536):
        peer.sendall(data)


def close_first(peer: socket.socket) -> None:
    peer.sendall(b"last words")
    peer.shutdown(socket.SHUT_WR)
    heard = peer.makefile("rb").read()
    with open("/tmp/heard", "wb") as file:
        file.write(heard)


def web(peer: socket.socket) -> None:
    """Answers a request with itself, and a short WebSocket message with its capitals."""
    stream = peer.makefile("rb")
    lines = list(iter(lambda: stream.readline().strip(), b""))
    headers = dict(line.lower().partition(b": ")[::2] for line in lines)
    if headers.get(b"upgrade") != b"websocket":
        body = b"\n".join([*lines, stream.read(int(headers.get(b"content-length", 0)))])
        peer.sendall(b"HTTP/1.1 200 OK\r\nSet-Cookie: a=1; Domain=localhost\r\n\r\n" + body)
        return
    key = next(line.split()[1] for line in lines if line.lower().startswith(b"sec-websocket-key"))
    proof = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
    peer.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n")
    peer.sendall(b"Sec-WebSocket-Accept: " + proof + b"\r\n\r\n")
    while head := stream.read(6):
        text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(stream.read(head[1] & 127)))
        peer.sendall(bytes([head[0], len(text)]) + text.upper())


def attend(peer: socket.socket, talk: Callable[[socket.socket], None]) -> None:
    with peer:
        talk(peer)


def serve(listener: socket.socket, talk: Callable[[socket.socket], None]) -> None:
    while True:
        threading.Thread(target=attend, args=(listener.accept()[0], talk)).start()


never_accepts = socket.create_server(("127.0.0.1", 7000), backlog=512)
for host, port, talk in [
    ("127.0.0.1", 7001, echo),
    ("::1", 7002, echo),
    ("169.254.0.2", 7003, echo),
    ("0.0.0.0", 7004, close_first),
    ("127.0.0.1", 8000, web),
]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    threading.Thread(target=serve, args=(socket.create_server((host, port), family=family), talk)).start()
