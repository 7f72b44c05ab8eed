"""Runs in every guest of the benchmark: holds memory, and takes one request at a time from a FIFO."""

import mmap
import os
import random
import select
import socket
import sys
import threading
import time

MIB = 1 << 20
PAGE = 4096
RUN = 64 << 10
FILE_BYTES = 64 * MIB
PORT = 5000
# Firecracker 1.12 can repeat part of a larger vsock packet.
MAX_WRITE = 28 << 10

memory = memoryview(mmap.mmap(-1, int(sys.argv[1]) * MIB, flags=mmap.MAP_PRIVATE))
file = os.open("/var/tmp/bench.data", os.O_RDWR | os.O_CREAT)
requests = os.open("/dev/shm/requests", os.O_RDWR)
answers = os.open("/dev/shm/answers", os.O_RDWR)
longest = 0


def fill():
    """Copies of a random pool, each shifted, so that no two pages are equal and none can be compressed."""
    pool = memoryview(os.urandom(4 * MIB + PAGE))
    for shift, start in enumerate(range(0, len(memory), 4 * MIB)):
        memory[start : start + 4 * MIB] = pool[shift : shift + 4 * MIB]


def step(seed):
    """Changes 4 MiB of memory and 1 MiB of a file, in runs at places that the seed chooses."""
    places = random.Random(seed)
    for run in places.sample(range(len(memory) // RUN), 4 * MIB // RUN):
        memory[run * RUN : (run + 1) * RUN] = os.urandom(RUN)
    for run in places.sample(range(FILE_BYTES // RUN), MIB // RUN):
        os.pwrite(file, os.urandom(RUN), run * RUN)
    return 0


def churn(mib):
    """Changes this much memory, in runs at random places, to new copies of a pool as `fill` makes them."""
    pool = memoryview(os.urandom(RUN + mib * MIB // RUN))
    for shift, run in enumerate(random.sample(range(len(memory) // RUN), mib * MIB // RUN)):
        memory[run * RUN : (run + 1) * RUN] = pool[shift : shift + RUN]
    return 0


def read(mib):
    """Reads from each page. The rest of a page would cost both sides the same, and so flatter the ratio."""
    return len(memory[: mib * MIB : PAGE].tobytes())


def watch(tick_micros):
    """Answers at once, and then looks at the clock every tick until the next request."""
    global longest
    os.write(answers, b"0\n")
    longest, last, requested = 0, time.monotonic_ns(), False
    while not requested:
        requested = select.select([requests], [], [], tick_micros / 1e6)[0]
        now = time.monotonic_ns()
        longest, last = max(longest, now - last), now


def gap(_):
    return longest // 1000


def stream(listener):
    """A plain vsock stream: `<` or `>` and a length, and then as many bytes in or out."""
    buffer = memoryview(bytearray(256 << 10))
    while True:
        with listener.accept()[0] as peer:
            header = peer.recv(9, socket.MSG_WAITALL)
            left, inward = int.from_bytes(header[1:], "big"), header[:1] == b"<"
            while left > 0:
                left -= (peer.recv_into(buffer) or left) if inward else peer.send(memory[: min(left, MAX_WRITE)])
            peer.send(b".")
            peer.recv(1)


def main():
    fill()
    step(0)
    os.sync()
    listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    listener.bind((socket.VMADDR_CID_ANY, PORT))
    listener.listen()
    threading.Thread(target=stream, args=[listener]).start()
    os.write(1, b"ready")
    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    while True:
        name, number = os.read(requests, 100).split()
        answer = {b"step": step, b"churn": churn, b"read": read, b"watch": watch, b"gap": gap}[name](int(number))
        if answer is not None:
            os.write(answers, b"%d\n" % answer)


main()
