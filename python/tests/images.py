"""Small root file systems and images, made with the tools that scripts/setup.sh --dev installs."""

import shutil
import subprocess
from pathlib import Path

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
    for arguments in (
        ["init", "--layout", layout],
        ["new", "--image", image],
        ["insert", "--rootless", "--image", image, root, "/"],
        ["config", "--image", image, *settings],
    ):
        subprocess.run(["umoci", *arguments], check=True)
    return f"oci:{image}"
