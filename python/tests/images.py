"""Small root file systems and images, made with the tools that scripts/setup.sh --dev installs."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support import REPOSITORY, eventually

PROGRAMS = "cat chmod echo find grep id ln ls mkdir mv pwd rm sh sleep stat tail tar test touch true whoami"


def write(folder: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def busybox(root: Path) -> Path:
    """A shell and a few programs, with the users `root` and `app`. It needs no libc."""
    passwd = "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/tmp:/bin/sh\n"
    write(root, {"etc/passwd": passwd, "etc/group": "root:x:0:\napp:x:1234:\n"})
    for folder in ("bin", "tmp"):
        (root / folder).mkdir()
    (root / "tmp").chmod(0o1777)
    shutil.copy("/bin/busybox", root / "bin")
    for program in PROGRAMS.split():
        (root / "bin" / program).symlink_to("busybox")
    return root


def oci_layout(layout: Path, *settings: str) -> str:
    """An image of `busybox`, with options of `umoci config`. Returns its reference."""
    root, image = busybox(layout.with_name(f"{layout.name}-root")), f"{layout}:latest"
    # Or two tests in one second would make the same layer, and the second would find it cached.
    write(root, {"etc/layout": str(layout)})
    for arguments in (
        ["init", "--layout", layout],
        ["new", "--image", image],
        ["insert", "--rootless", "--image", image, root, "/"],
        ["config", "--image", image, *settings],
    ):
        subprocess.run(["umoci", *arguments], check=True)
    return f"oci:{image}"


@contextmanager
def registry(folder: Path, image: str) -> Iterator[str]:
    """Debian's registry on loopback, for `user` with the password `secret`. Gives the reference of `image` in it."""
    settings = {
        "version": 0.1,
        "http": {"addr": "127.0.0.1:0"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "users")}},
    }
    users = "user:$2b$04$sandtreesandtreesandturefzRSQrAoaOyOU7xHwbdnuq8X8/Sj2"
    write(folder, {"config.yml": json.dumps(settings), "users": users})
    argv = [REPOSITORY / "scripts/tool.sh", "docker-registry", "serve", folder / "config.yml"]
    with (folder / "log").open("w") as log, subprocess.Popen(argv, stdout=log, stderr=log) as server:
        try:
            host = eventually(lambda: re.search(r'listening on (\S+)"', (folder / "log").read_text()))[1]
            push = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
            subprocess.run([*push, "--dest-creds=user:secret", image, f"docker://{host}/tests/image"], check=True)
            yield f"{host}/tests/image"
        finally:
            server.kill()
