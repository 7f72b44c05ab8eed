#!/usr/bin/env bash
# Builds a QEMU that does not freeze guests: this distribution's source package, with tests/qemu/inject-once.patch.
# Prints the folder that holds it. Put that folder first on PATH before `sandtree up`.
# Usage: scripts/qemu.sh
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
cache=${SANDTREE_CACHE:-$HOME/.cache/sandtree}
# shellcheck disable=SC1091 # It belongs to the system.
read -r system codename < <(. /etc/os-release && echo "$ID $VERSION_CODENAME")
# The patch and the devices decide what is built.
folder=$cache/qemu-$codename-$(cat "$checkout"/tests/qemu/* | sha256sum | cut -c 1-16)

# apt gets a configuration of its own, since most systems list no source packages.
fetch_source() {
    # shellcheck disable=SC2016 # apt expands these.
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Component: main' | sort -u |
        awk -v codename="$codename" -v keyring="/usr/share/keyrings/$system-archive-keyring.gpg" \
            '$2 == codename || $2 == codename "-updates" { print "deb-src [signed-by=" keyring "]", $0, "main" }' >sources.list
    mkdir -p lists/partial
    local apt=(apt-get -qq -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$PWD"
        -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null -o "Dir::State::Lists=$PWD/lists")
    "${apt[@]}" update
    "${apt[@]}" source qemu
}

build() {
    fetch_source
    cd qemu-*/
    patch target/i386/tcg/sys*/svm_helper.c "$checkout/tests/qemu/inject-once.patch"
    cp "$checkout/tests/qemu/devices.mak" configs/devices/x86_64-softmmu/sandtree.mak
    # The option that forbids downloads was renamed in QEMU 8.1.
    local offline=--with-git-submodules=ignore
    if grep -q -e --disable-download configure; then offline=--disable-download; fi
    PATH=/usr/bin:/bin ./configure --target-list=x86_64-softmmu "$offline" \
        --without-default-features --enable-tcg --enable-slirp --enable-coroutine-pool \
        --without-default-devices --with-devices-x86_64=sandtree \
        --disable-debug-info --disable-qom-cast-debug --disable-werror \
        --disable-install-blobs --firmwarepath=/usr/share/qemu:/usr/share/seabios
    ninja -C build qemu-system-x86_64
}

mkdir -p "$cache"
exec 9>"$cache/.qemu.lock"
flock 9
if [ ! -d "$folder" ]; then
    "$checkout/scripts/setup.sh" --qemu
    echo "Building QEMU, once" >&2
    work=$(mktemp -d)
    trap '[ -d "$folder" ] || tail -n 40 "$work/log" >&2; rm -rf "$work"' EXIT
    cd "$work"
    (build) >log 2>&1 </dev/null
    install -D --strip --target-directory "$folder.new" "$work"/qemu-*/build/qemu-system-x86_64
    mv "$folder.new" "$folder"
fi
echo "$folder"
