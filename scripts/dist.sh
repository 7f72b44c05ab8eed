#!/usr/bin/env bash
# Makes the files of a release, from programs that are already built.
# Usage: scripts/dist.sh PROGRAMS_FOLDER OUTPUT_FOLDER
set -euo pipefail

if [ $# -ne 2 ]; then
    echo "usage: $0 PROGRAMS_FOLDER OUTPUT_FOLDER" >&2
    exit 2
fi
programs=$(realpath "$1")
output=$(realpath --canonicalize-missing "$2")
cd "$(dirname "$0")/.."
umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/out"
version=$("$programs/sandtree" --version | cut -d ' ' -f 2)

# Lays the programs and their files out under a prefix.
stage_programs() {
    local prefix=$1
    install -D --strip -t "$prefix/bin" "$programs"/sandtree{,-guest,-bench}
    install -D -m 644 -t "$prefix/lib/systemd/system" packaging/sandtree.service
    install -D -m 644 -t "$prefix/share/doc/sandtree" README.md CHANGELOG.md LICENSE
    install -D -m 644 -t "$prefix/share/doc/sandtree/docs" docs/*
    install -D -m 644 -t "$prefix/share/sandtree" packaging/config.toml
    install -t "$prefix/share/sandtree" scripts/demo.sh
    mkdir -p "$prefix"/share/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    "$programs/sandtree" completions bash >"$prefix/share/bash-completion/completions/sandtree"
    "$programs/sandtree" completions zsh >"$prefix/share/zsh/vendor-completions/_sandtree"
    "$programs/sandtree" completions fish >"$prefix/share/fish/vendor_completions.d/sandtree.fish"
}

# Usage: make_tarball PACKAGE
make_tarball() {
    tar --directory "$work/$1/usr" --owner 0 --group 0 --sort name --zstd --create \
        --file "$work/out/$1-$version-x86_64.tar.zst" .
}

# Usage: make_deb PACKAGE [LIBRARIES]
make_deb() {
    local root=$work/$1 size
    size=$(du -sk "$root" | cut -f 1)
    mkdir -p "$root/DEBIAN"
    # shellcheck disable=SC2016 # These are the names to replace.
    VERSION=$version SIZE=$size LIBRARIES=${2-} envsubst '$VERSION $SIZE $LIBRARIES' \
        <"packaging/deb/$1.control" >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zzstd -z3 --build "$root" "$work/out" >/dev/null
}

# The packages, with versions, of the libraries that the programs need.
libraries() (
    mkdir "$work/debian"
    cd "$work"
    touch debian/control
    dpkg-shlibdeps -O sandtree/usr/bin/* 2>/dev/null | sed 's/^shlibs:Depends=//'
)

root=$work/sandtree
stage_programs "$root/usr"
make_tarball sandtree
sed -i 's|/usr/local/bin/|/usr/bin/|' "$root/usr/lib/systemd/system/sandtree.service"
# It can hold a proxy's password.
install -D -m 600 -t "$root/etc/sandtree" packaging/config.toml
install -D -t "$root/DEBIAN" packaging/deb/{postinst,prerm,postrm}
echo /etc/sandtree/config.toml >"$root/DEBIAN/conffiles"
needed=$(libraries)
make_deb sandtree "$needed"

mkdir -p "$work/sandtree-bundle/usr/lib/sandtree"
# In an empty home, so that no settings of this machine's own get into the release.
SANDTREE_HOME=$work/home "$programs/sandtree" bundle "$work/sandtree-bundle/usr/lib/sandtree/bundle"
chmod -R a+rX "$work/sandtree-bundle"
make_tarball sandtree-bundle
make_deb sandtree-bundle

scripts/python-env.sh
target/python/venv/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$work/out" ./python

(cd "$work/out" && sha256sum -- * >../SHA256SUMS)
mkdir -p "$output"
rm -f "$output"/sandtree[-_]*
mv "$work"/out/* "$work/SHA256SUMS" "$output"
ls -lh "$output"
