#!/usr/bin/env bash
# Runs a program that tests need. Where it is not installed, unpacks it from the distribution's package into the cache,
# since installing that package would start a server.
# Usage: scripts/tool.sh promtool|docker-registry [ARGUMENT...]
set -euo pipefail

program=${1-}
case $program in
promtool) packages=(promtool prometheus) ;;
docker-registry) packages=(docker-registry) ;;
*)
    echo "usage: $0 promtool|docker-registry [ARGUMENT...]" >&2
    exit 2
    ;;
esac
if command -v "$program" >/dev/null; then
    exec "$@"
fi

online=$(realpath "$(dirname "$0")/online.sh")
cache=${SANDTREE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sandtree}
[ -x "$cache/$program" ] || (
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/$program.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    # With lists of its own, apt needs no root, and works where the system's are stale or missing.
    mkdir -p lists/partial
    apt=("$online" apt-get -qq -o Acquire::Retries=3 -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update || echo "$0: apt-get update failed; trying with the lists that arrived"
    for package in "${packages[@]}"; do
        if "${apt[@]}" download "$package"; then break; fi
    done
    dpkg-deb --fsys-tarfile ./*.deb | tar -x "./usr/bin/$program"
    mv "usr/bin/$program" "$cache/$program"
) >&2 </dev/null
exec "$cache/$program" "${@:2}"
