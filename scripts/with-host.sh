#!/usr/bin/env bash
# Runs a command against a host of its own, in a temporary home, and removes both afterwards.
# Usage: scripts/with-host.sh COMMAND [ARGUMENT...]
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

SANDTREE_BIN=${SANDTREE_BIN:-${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/debug/sandtree}
if ! found=$(command -v -- "$SANDTREE_BIN"); then
    echo "$0: there is no program $SANDTREE_BIN; run \`cargo build\`, or set SANDTREE_BIN" >&2
    exit 2
fi
SANDTREE_BIN=$(realpath -- "$found")
# The distribution's own QEMU freezes guests at random.
PATH=$("$(dirname "$0")/qemu.sh"):$PATH
SANDTREE_HOME=$(mktemp -d -t sandtree-home.XXXXXX)
export SANDTREE_BIN SANDTREE_HOME
# These would point the command at somebody's real daemon.
unset SANDTREE_URL SANDTREE_TOKEN

finish() {
    local status=$? log
    trap '' INT TERM HUP
    if [ "$status" -ne 0 ]; then
        for log in "$SANDTREE_HOME"/logs/*.log; do
            if [ -s "$log" ]; then
                printf '\n--- the end of %s\n' "${log##*/}"
                tail -n 60 "$log"
            fi >&2 || true
        done
    fi
    if "$SANDTREE_BIN" down --force; then
        # The native engine leaves its pool and its staging area mounted.
        findmnt -lno TARGET | while IFS= read -r target; do
            case $target in "$SANDTREE_HOME"/*) umount --lazy "$target" 2>/dev/null || true ;; esac
        done
        rm -rf --one-file-system "$SANDTREE_HOME"
    else
        echo "$0: the host in $SANDTREE_HOME did not stop" >&2
        [ "$status" -ne 0 ] || status=1
    fi
    exit "$status"
}
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# Any free ports: the default ones may be a real daemon's, and nothing may depend on them.
mkdir -m 700 "$SANDTREE_HOME/run"
printf 0 | tee "$SANDTREE_HOME"/run/last-{gateway,agent}-port >"$SANDTREE_HOME/run/last-port"
"$(dirname "$0")/phase.sh" "start of a host" "$SANDTREE_BIN" up
"$@"
