#!/usr/bin/env bash
# Runs promtool. Where it is not installed, unpacks it from the distribution's package into the cache: on Debian 12
# that package is the whole of Prometheus, and installing it would start a server.
# Usage: scripts/promtool.sh ARGUMENT...
set -euo pipefail

if command -v promtool >/dev/null; then
    exec promtool "$@"
fi

cache=${SANDTREE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sandtree}
if [ ! -x "$cache/promtool" ]; then
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/promtool.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    # With lists of its own, apt needs no root, and works where the system's are stale or missing.
    mkdir -p "$work/lists/partial"
    apt=(apt-get -qq -o Acquire::Retries=3 -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    (
        cd "$work"
        "${apt[@]}" update || echo "$0: apt-get update failed; trying with the lists that arrived"
        "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
        dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
    ) >&2 </dev/null
    mv "$work/usr/bin/promtool" "$cache/promtool"
fi
"$cache/promtool" "$@"
