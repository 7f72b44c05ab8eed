#!/usr/bin/env bash
# Runs the end-to-end tests that fit the host of scripts/with-host.sh, or those of them that match the arguments.
# Usage: scripts/with-host.sh scripts/e2e.sh [FILTER | OPTION]...
set -euo pipefail

# tests/e2e/main.rs says what these modules hold.
case ${SANDTREE_TEST_HOST:?run this through scripts/with-host.sh} in
container) others=(vm emulated) ;;
emulated-container) others=(vm local) ;;
emulated) others=(container local) ;;
native) others=(container local emulated) ;;
esac
skips=()
for module in "${others[@]}"; do skips+=(--skip "$module::"); done

cd "$(dirname "$0")/../tests"
if [ "${1:-}" = --exact ] && [ "$("$SANDTREE_E2E" --list "${skips[@]}" "$@" | grep -c ': test$')" -ne $(($# - 1)) ]; then
    echo "$0: not all of these are tests for this host: ${*:2}" >&2
    exit 2
fi
# One at a time: they share one host, and some look at everything on it.
exec "${SANDTREE_E2E:?make sets this to the built tests}" --test-threads=1 "${skips[@]}" "$@"
