#!/usr/bin/env bash
# Installs what Sandtree needs and this machine lacks, on Debian 12, Debian 13 or Ubuntu. Rust itself is up to you.
# Usage: scripts/setup.sh [--bench | --dev | --dist | --full | --fuzz | --qemu | --server]
set -euo pipefail

packages=(
    # To compile: a linker, and the C parts of SQLite and zstd.
    gcc libc6-dev make
    # To fetch Firecracker and the kernel.
    ca-certificates curl gzip python3-pip unzip xz-utils
    # To build images, as root or not. mmdebstrap finds a release's mirrors with distro-info-data.
    distro-info-data mmdebstrap mount squashfs-tools uidmap
    # For the native engine.
    e2fsprogs xfsprogs
    # For the emulated host.
    qemu-system-x86
)
case "$*" in
'') ;;
--dev) packages+=(python3-venv shellcheck busybox-static iproute2 libcap2-bin skopeo umoci) ;;
--full) packages+=(chromium) ;;
--qemu) packages+=(dpkg-dev libfdt-dev libglib2.0-dev libpixman-1-dev libslirp-dev meson ninja-build patch pkgconf python3-venv zlib1g-dev) ;;
--dist) packages+=(binutils dpkg-dev gettext-base python3-venv zstd) ;;
--server) packages+=(debian-archive-keyring dpkg-dev gpg openssh-client) ;;
--bench) packages+=(runc) ;;
--fuzz) packages+=(g++) ;;
*)
    echo "usage: $0 [--bench | --dev | --dist | --full | --fuzz | --qemu | --server]" >&2
    exit 2
    ;;
esac

if ! command -v dpkg-query >/dev/null; then
    echo "$0: this is not Debian or Ubuntu; install your system's packages for: ${packages[*]}" >&2
    exit 1
fi

missing=()
for package in "${packages[@]}"; do
    case $(dpkg-query --show --showformat='[${db:Status-Status}]' "$package" 2>/dev/null) in
    *'[installed]'*) ;;
    *) missing+=("$package") ;;
    esac
done
[ ${#missing[@]} -gt 0 ] || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300)
if [ "$(id -u)" -ne 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "$0: there is no sudo; as root, run: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    apt=(sudo "${apt[@]}")
fi

echo "Installing ${missing[*]}" >&2
# One unreachable third-party source fails the update, though the distribution's own lists arrived.
"${apt[@]}" update >&2 || echo "$0: apt-get update failed; trying with the lists that there are" >&2
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >&2
