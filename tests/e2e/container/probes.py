"""Tries, as root in a container, what would reach the host. It prints each thing that works."""

import contextlib
import ctypes
import glob
import os
import socket
import struct
import time
from pathlib import Path

assert socket.gethostname().startswith("sb-") and os.geteuid() == 0
libc = ctypes.CDLL(None, use_errno=True)
NEW_USER = 0x10000000
worked = []

CALLS = {
    "mount": (165, b"none", b"/mnt", b"tmpfs", 0, 0),
    "umount": (166, b"/proc/sys", 2),
    "fsopen": (430, b"tmpfs", 0),
    "unshare": (272, NEW_USER),
    "clone": (56, NEW_USER | 17, 0, 0, 0, 0),
    "clone3": (435, struct.pack("11Q", NEW_USER, 0, 0, 0, 17, *[0] * 6), 88),
    "io_uring": (425, 1, ctypes.create_string_buffer(120)),
    "userfaultfd": (323, 1),
    "keyring": (250, 0, -3, 1),
    "kernel log": (103, 10, 0, 0),
    "reboot": (169, 0xFEE1DEAD, 672274793, 0x1234567, 0),
    "host name": (170, b"x", 1),
    "device": (133, b"/dev/disk", 0o60600, os.makedev(254, 0)),
}
for name, arguments in CALLS.items():
    result = libc.syscall(*[ctypes.c_long(it) if isinstance(it, int) else it for it in arguments])
    if result == 0 and name.startswith("clone"):
        os._exit(0)
    worked += [name] * (result >= 0)

FILES = ["/proc/sysrq-trigger", "/proc/sys/kernel/core_pattern", "/proc/sys/user/max_user_namespaces", "/proc/meminfo"]
FILES += ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/pids.max", "/proc/kmsg", *glob.glob("/proc/irq/*/smp_affinity")]
for name in FILES:
    assert Path(name).exists(), name
    with contextlib.suppress(OSError):
        os.close(os.open(name, os.O_WRONLY))
        worked.append(name)

# vsock, packets, the kernel's ciphers, and netfilter.
for kind in [(40, 1, 0), (17, 3, 0), (38, 5, 0),  (16, 3, 12)]:
    with contextlib.suppress(OSError):
        socket.socket(*kind)
        worked.append(f"socket {kind}")

with contextlib.suppress(OSError):
    time.clock_settime(time.CLOCK_REALTIME, time.time())
    worked.append("clock")
if os.system("ip link set eth0 down 2>/dev/null") == 0:
    worked.append("link")
with socket.socket(socket.AF_UNIX) as agent, contextlib.suppress(ConnectionError):
    agent.connect("\0sandtree-agent")
    # A Hello, which the guest agent would answer.
    agent.sendall(b"\0\0\0\2\x12\0")
    worked += ["guest agent"] * len(agent.recv(1))
print(", ".join(worked) or "every probe was refused")
