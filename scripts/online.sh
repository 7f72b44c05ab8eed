#!/usr/bin/env bash
# Runs a command that installs something for a test. Under scripts/with-host.sh, whose namespaces have no route out, it
# runs outside them.
# Usage: scripts/online.sh COMMAND [ARGUMENT...]
set -euo pipefail

[ -n "${SANDTREE_OUTER_NETWORK:-}" ] || exec "$@"
exec nsenter --net="$SANDTREE_OUTER_NETWORK" --mount="${SANDTREE_OUTER_NETWORK%/*}/mnt" \
    env --chdir="$PWD" --unset=SANDTREE_OUTER_NETWORK "$@"
