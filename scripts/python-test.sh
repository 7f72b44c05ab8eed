#!/usr/bin/env bash
# Tests the SDK, its adapters and the examples against the running daemon in SANDTREE_HOME: see scripts/with-host.sh.
# With --no-daemon it runs the other tests, which need no running daemon. --full adds the slow ones of either set.
# Usage: scripts/python-test.sh [--no-daemon] [--full] [PYTEST_ARGUMENT...]
set -euo pipefail

speed=(-m 'not full')
daemon=()
while true; do
    case ${1:-} in
    --full) speed=() ;;
    --no-daemon) daemon=(--no-daemon) ;;
    *) break ;;
    esac
    shift
done

if [ ${#daemon[@]} -ne 0 ]; then
    # For the slow tests that start hosts of their own.
    SANDTREE_BIN=${SANDTREE_BIN:-${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/debug/sandtree}
    case $SANDTREE_BIN in */*) SANDTREE_BIN=$(realpath --canonicalize-missing -- "$SANDTREE_BIN") ;; esac
    export SANDTREE_BIN
elif [ ! -f "${SANDTREE_HOME:-}/client.json" ]; then
    echo "$0: SANDTREE_HOME names no running daemon; run: scripts/with-host.sh $0, or: $0 --no-daemon" >&2
    exit 2
fi

cd "$(dirname "$0")/.."
scripts/python-env.sh
PATH=$PWD/target/python/venv/bin:$PATH
# The frameworks bring a dozen plugins, which are slow to load and of which one reports to a service.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
cache=$PWD/target/python/pytest
cd python
# Under nohup or in a shell's background, the programs that tests interrupt would inherit ignored signals.
exec env --default-signal pytest -p pytest_asyncio.plugin -p pytest_timeout -o cache_dir="$cache" --durations=15 \
    "${daemon[@]}" "${speed[@]}" "$@"
