"""Makes packages to upgrade from: a release's own, with a lower version, and a marked kernel, CRIU and python image."""

import hashlib
import re
import shutil
import tarfile
from pathlib import Path

from systems import run

# In the output of `uname -v`, in place of "Debian".
KERNEL_MARK = "Former"
IMAGE_MARK = "/etc/former"
# A file beside crun and CRIU.
TOOLS_MARK = "former"


def mark_bundle(bundle: Path, work: Path) -> None:
    [kernel] = bundle.glob("kernel-*/vmlinux")
    marked, count = re.subn(rb"(?<=PREEMPT_DYNAMIC )Debian", KERNEL_MARK.encode(), kernel.read_bytes())
    assert count > 0
    kernel.write_bytes(marked)

    [tools] = bundle.glob("container-*/container-tools.tar")
    with tarfile.open(tools, "a") as archive:
        archive.addfile(tarfile.TarInfo(TOOLS_MARK))

    [image] = bundle.glob("image-files-*/image.squashfs")
    run("unsquashfs", "-quiet", "-dest", work / "files", image)
    mark = work / "files" / IMAGE_MARK.lstrip("/")
    mark.parent.mkdir(exist_ok=True)
    mark.touch()
    run("mksquashfs", work / "files", image, "-quiet", "-noappend", "-comp", "lz4")
    image.with_name("sha256").write_text(hashlib.sha256(image.read_bytes()).hexdigest())


def make_release(release: Path, folder: Path, work: Path) -> None:
    folder.mkdir()
    for package in release.glob("*.deb"):
        tree = work / package.stem
        run("dpkg-deb", "--raw-extract", package, tree)
        version = run("dpkg-deb", "--field", package, "Version").strip()
        control = tree / "DEBIAN/control"
        control.write_text(control.read_text().replace(f" {version}", f" {version}~earlier"))
        if (bundle := tree / "usr/lib/sandtree/bundle").exists():
            mark_bundle(bundle, work)
        run("dpkg-deb", "-Znone", "--build", tree, folder)
        shutil.rmtree(tree)
    for wheel in release.glob("*.whl"):
        shutil.copy(wheel, folder)
    (folder / "SHA256SUMS").write_text(run("sha256sum", *(file.name for file in folder.iterdir()), cwd=folder))
