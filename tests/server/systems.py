"""Stock server systems, as folders. They hold nothing of Sandtree's."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("SANDTREE_CACHE") or Path.home() / ".cache/sandtree")
SERVER_PACKAGES = "ca-certificates,dbus,initramfs-tools,kmod,openssh-server,procps,sudo,systemd,systemd-sysv,udev"


@dataclass(frozen=True)
class System:
    suite: str
    kernel: str
    python: str
    is_ubuntu: bool = False
    has_kvm: bool = True


SYSTEMS = {
    "debian-12": System("bookworm", "linux-image-amd64", "3.11"),
    "debian-13": System("trixie", "linux-image-amd64", "3.13"),
    "debian-13-no-kvm": System("trixie", "linux-image-amd64", "3.13", has_kvm=False),
    "ubuntu-22.04": System("jammy", "linux-image-virtual-hwe-22.04", "3.10", is_ubuntu=True),
    "ubuntu-24.04": System("noble", "linux-image-virtual", "3.12", is_ubuntu=True),
    "ubuntu-24.04-no-kvm": System("noble", "linux-image-virtual", "3.12", is_ubuntu=True, has_kvm=False),
}

# What an installer or cloud-init would do. The packages that the install page needs are only downloaded.
FIRST_BOOT_SETTINGS = r"""
useradd --create-home --shell /bin/bash alice
useradd --create-home --shell /bin/bash bob
echo 'alice ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/alice
echo '/dev/vda / ext4 defaults 0 0' >/etc/fstab
printf '[Match]\nName=en*\n[Network]\nDHCP=ipv4\n' >/etc/systemd/network/dhcp.network
systemctl enable systemd-networkd
# QEMU loads the initramfs from outside, so a new one would take minutes to make and never be used.
echo update_initramfs=no >/etc/initramfs-tools/update-initramfs.conf
mkdir -p /srv/packages/partial
apt-get install --yes --download-only -o Dir::Cache::archives=/srv/packages $WANTED >/dev/null
"""


def run(*argv, **options) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def root_folder(system: System, wanted: list[str]) -> Path:
    """Its /srv/packages has `wanted` and their dependencies, and the SDK's, so that it needs no network."""
    key = hashlib.sha256(Path(__file__).read_bytes() + repr(wanted).encode()).hexdigest()[:16]
    folder = CACHE / f"server-{system.suite}-{key}"
    if folder.exists():
        return folder
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    ubuntu = ["--components=main,universe", f"--keyring={REPOSITORY}/crates/image/keys/ubuntu.asc"]
    run(
        *["mmdebstrap", "--quiet", "--mode=root", "--variant=important", *(ubuntu if system.is_ubuntu else [])],
        f"--include={SERVER_PACKAGES},{system.kernel}",
        '--customize-hook=chroot "$1" sh -euc "$SETTINGS"',
        *[system.suite, partial],
        env={**os.environ, "SETTINGS": FIRST_BOOT_SETTINGS, "WANTED": " ".join(wanted), "TMPDIR": "/tmp"},
    )
    packages = partial / "srv/packages"
    (packages / "Packages").write_text(run("dpkg-scanpackages", ".", cwd=packages, stderr=subprocess.DEVNULL))
    run(
        *[sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", packages],
        *["--python-version", system.python, "--platform", "manylinux2014_x86_64", "grpcio", "protobuf"],
    )
    for source in (partial / "etc/apt/sources.list.d").iterdir():
        source.unlink()
    (partial / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/srv/packages ./\n")
    (partial / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /srv/packages\n")
    (partial / "etc/hostname").write_text("server\n")
    (partial / "etc/hosts").write_text("127.0.0.1 localhost server\n")
    (partial / "etc/resolv.conf").unlink()
    partial.rename(folder)
    return folder


def run_in_namespaces(root: Path, work: Path, downloads: Path, script: str) -> str:
    """Runs a script as root in a copy of the system, on this machine's kernel and with its network.

    It is the first process of its namespace, so that programs don't take it for a chroot, as on a real server.
    """
    copy = work / "copy"
    run("cp", "--archive", root, copy)
    for name in ("hosts", "resolv.conf"):
        shutil.copy(f"/etc/{name}", copy / "etc")
    enter = """
        mount --bind "$1" "$1" && mount --bind -o ro "$2" "$1/mnt" && mount -t sysfs -o ro sysfs "$1/sys"
        exec unshare --pid --fork --kill-child --root="$1" --wd=/mnt --mount-proc bash -euc "$3"
    """
    kept = {name: os.environ[name] for name in ("http_proxy", "SANDTREE_SOURCES") if name in os.environ}
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "DEBIAN_FRONTEND": "noninteractive", **kept}
    try:
        argv = ["unshare", "--mount", "sh", "-euc", enter, "sh", copy, downloads, script]
        return run(*argv, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, timeout=3600)
    finally:
        run("rm", "-rf", "--one-file-system", copy)
