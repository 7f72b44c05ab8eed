"""Holds one of each thing that is hard to save, and reads them all back once it gets a line."""

import ctypes
import fcntl
import mmap
import os
import socket
import sqlite3
from pathlib import Path


def holding(name, text):
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT)
    os.write(descriptor, text)
    return descriptor


server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()).close()
server.accept()[0].close()
caller = socket.create_connection(server.getsockname())
tcp, _ = server.accept()
caller.sendall(b"tcp")
near, far = socket.socketpair()
near.sendall(b"unix")
named = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
named.bind("socket")
master, slave = os.openpty()
fcntl.flock(holding("locked", b""), fcntl.LOCK_EX)
deleted, relinked = holding("deleted", b"deleted"), holding("first", b"relinked")
os.link("first", "second")
for name in ("deleted", "first"):
    os.unlink(name)
mapped = mmap.mmap(holding("/dev/shm/mapped", b"......"), 6)
shared = mmap.mmap(-1, 6)
mapped[:], shared[:] = b"mapped", b"shared"
libc = ctypes.CDLL(None)
watch = libc.inotify_init()
os.makedirs("deep/folder")
assert libc.inotify_add_watch(watch, b"deep/folder", 0x100) > 0
assert libc.inotify_add_watch(watch, b"/usr/share", 0x100) > 0
database = sqlite3.connect("database")
database.execute("CREATE TABLE numbers (n)")
database.execute("INSERT INTO numbers VALUES (42)")
Path("ready").touch()

input()
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"named", "socket")
os.write(slave, b"pty")
Path("deep/folder/watched").touch()
database.commit()
found = [tcp.recv(9), far.recv(9), named.recv(9), os.read(master, 9), os.pread(deleted, 9, 0), os.pread(relinked, 9, 0)]
found += [mapped[:], shared[:], os.read(watch, 99)[16:].rstrip(b"\0")]
print(b" ".join(found).decode(), *sqlite3.connect("database").execute("SELECT n FROM numbers").fetchone())
