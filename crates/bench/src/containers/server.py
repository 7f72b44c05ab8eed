"""A web server that holds 64 MiB. It answers with the number of steps that it has taken."""

import http.server
import mmap
import os
import random
import socketserver

MIB = 1 << 20
RUN = 64 << 10

memory = mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE)
for start in range(0, len(memory), RUN):
    memory[start : start + RUN] = os.urandom(RUN)


class Handler(http.server.BaseHTTPRequestHandler):
    steps = 0

    def do_GET(self):
        if self.path == "/step":
            Handler.steps += 1
            for run in random.sample(range(len(memory) // RUN), 4 * MIB // RUN):
                memory[run * RUN : (run + 1) * RUN] = os.urandom(RUN)
        self.wfile.write(b"%d\n" % Handler.steps)


socketserver.TCPServer(("127.0.0.1", 8000), Handler).serve_forever()
