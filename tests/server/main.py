"""Installs a release on stock server systems, as an operator would. It needs root.

Usage: main.py RELEASE_FOLDER [SYSTEM...]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import earlier
from engines import WithContainers, WithFirecracker
from server import Server
from systems import SYSTEMS, root_folder, run, run_in_namespaces

# With no bundle, the system's own mmdebstrap, apt and sqfstar have to fetch the kernel and build an image.
BUILD_AS_ROOT = """
if ischroot; then exit 1; fi
apt-get update
apt-get install --yes ./new/sandtree_*.deb
dpkg-deb --fsys-tarfile new/sandtree-bundle_*.deb | tar -x -C /tmp --wildcards '*/firecracker-*'
SANDTREE_FIRECRACKER_DIR=$(echo /tmp/usr/lib/sandtree/bundle/firecracker-*) sandtree bundle /tmp/own base
test -s /tmp/own/kernel-*/vmlinux
test -s /tmp/own/image-base-*/image.squashfs
"""
# Two systems can share a root folder.
MAKING_A_SYSTEM = threading.Lock()


@contextmanager
def timed(name: str, title: str):
    start = time.monotonic()
    yield
    print(f"{name}: ok: {title} ({time.monotonic() - start:.0f} s)", flush=True)


def rehearse(name: str, downloads: Path, work: Path) -> None:
    system = SYSTEMS[name]
    [package] = downloads.glob("new/sandtree_*.deb")
    depends = re.findall(r"(?:^|, )([\w.+-]+)", run("dpkg-deb", "--field", package, "Depends"))
    with MAKING_A_SYSTEM, timed(name, "make the system"):
        root = root_folder(system, [*depends, "python3-venv", "zstd"])
    with closing(Server(root, downloads, work, system.has_kvm)) as server:
        for step in (WithFirecracker if system.has_kvm else WithContainers)(server, system).steps():
            try:
                with timed(name, step.__name__.replace("_", " ")):
                    step()
            except Exception:
                print(server.attempt("sudo journalctl -u sandtree -n 60 --no-pager", timeout=120)[1])
                raise
    if system.has_kvm:
        with timed(name, "fetch the kernel and build an image as root"):
            run_in_namespaces(root, work, downloads, BUILD_AS_ROOT)


def passes(name: str, downloads: Path, work: Path) -> bool:
    work.mkdir()
    try:
        rehearse(name, downloads, work)
    except Exception as error:
        output = error.output if isinstance(error, subprocess.CalledProcessError) else ""
        console = "".join(file.read_text(errors="replace")[-2000:] for file in work.glob("console.log"))
        print(f"{name}: FAILED\n{traceback.format_exc()}{output}\n--- the end of its console\n{console}", flush=True)
        return False
    finally:
        for disk in work.glob("*.img"):
            disk.unlink()
    return True


def main() -> int:
    reaches_ubuntu = os.environ.get("SANDTREE_SOURCES") != "fallback"
    names = sys.argv[2:] or [name for name, system in SYSTEMS.items() if reaches_ubuntu or not system.is_ubuntu]
    if len(sys.argv) < 2 or not set(names) <= SYSTEMS.keys() or os.geteuid() != 0:
        sys.exit(f"{__doc__}The systems are: {', '.join(SYSTEMS)}")
    release = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="sandtree-server.", dir="/var/tmp") as folder:
        work = Path(folder)
        downloads = work / "downloads"
        shutil.copytree(release, downloads / "new")
        earlier.make_release(release, downloads / "earlier", work)
        # Each server keeps one CPU busy, and takes 6 GiB.
        with ThreadPoolExecutor(min(2, os.cpu_count() or 1)) as pool:
            results = list(pool.map(lambda name: passes(name, downloads, work / name), names))
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
