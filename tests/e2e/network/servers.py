"""The servers that play the internet, in a namespace of the test host. They run on the base image's Python.

Port 53 is DNS, 80 and 443 are the web, 3128 is an HTTP proxy, 7000 greets and echoes, and 7001 floods.
Each notes what it was asked in /tmp/seen.
"""

import contextlib
import hashlib
import http.server
import os
import socket
import socketserver
import ssl
import threading
from pathlib import Path

# Any other name is the public address.
ADDRESSES = {
    "private.test": "10.99.0.2",
    "metadata.test": "169.254.169.254",
    "loopback.test": "127.0.0.1",
    "public6.test": "2001:db8::2",
    "private6.test": "fd00:99::2",
    "mapped.test": "::ffff:10.99.0.2",
}
PUBLIC = "198.51.100.2"


def note(line):
    with open("/tmp/seen", "a") as seen:
        print(line, file=seen)


class Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, reply_by = self.request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        name, kind = ".".join(labels), query[at + 1 : at + 3]
        note(f"dns {name}")
        address = ADDRESSES.get(name, PUBLIC)
        family, its_kind = (socket.AF_INET6, b"\0\x1c") if ":" in address else (socket.AF_INET, b"\0\1")
        data = socket.inet_pton(family, address)
        record = b"\xc0\x0c" + kind + b"\0\1\0\0\0\0" + len(data).to_bytes(2) + data if kind == its_kind else b""
        head = query[:2] + b"\x81\x80\0\1" + bool(record).to_bytes(2) + bytes(4)
        reply_by.sendto(head + query[12 : at + 5] + record, self.client_address)


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        note(f"echo from {self.client_address[0].removeprefix('::ffff:')}")
        self.request.sendall(b"hello\n")
        copy(self.request, self.request)


class Flood(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while True:
                self.request.sendall(os.urandom(65536))


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key = self.headers.get("Authorization", "")
        note(f"web {self.headers['Host']} {self.path.split('/')[1]} {'with' if key else 'without'} a key")
        if self.path == "/":
            kind, body = "text/plain", f"{self.headers['Host']}\n".encode()
        elif self.path == "/key":
            kind, body = "text/plain", hashlib.sha256(key.encode()).hexdigest().encode()
        else:
            # Slow to import, and only the slow tests need it.
            import registries

            kind, body = registries.answer(self)
        self.send_response(200 if kind else 404)
        self.send_header("Content-Type", kind or "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def do_CONNECT(self):
        note(f"proxy {self.path} {self.headers['Proxy-Authorization']}")
        with socket.create_connection((PUBLIC, int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(server, self.connection), daemon=True).start()
            copy(self.connection, server)
        self.close_connection = True


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    daemon_threads = True


def main():
    handlers = {80: Web, 443: Web, 3128: Web, 7000: Echo, 7001: Flood}
    servers = {port: Server(("::", port), handler) for port, handler in handlers.items()}
    servers[53] = socketserver.UDPServer((PUBLIC, 53), Dns)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/tmp/server.pem", "/tmp/server.key")
    servers[443].socket = tls.wrap_socket(servers[443].socket, server_side=True, do_handshake_on_connect=False)
    for server in servers.values():
        threading.Thread(target=server.serve_forever, args=(60,)).start()
    Path("/tmp/seen").touch()


main()
