#!/usr/bin/env bash
# Tests the SDK, its adapters and the examples against the running daemon in SANDTREE_HOME: see scripts/with-host.sh.
# Usage: scripts/python-test.sh [--full] [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

select=(-m 'not full')
if [ "${1:-}" = --full ]; then
    select=()
    shift
fi
if [ ! -f "${SANDTREE_HOME:-}/client.json" ]; then
    echo "$0: SANDTREE_HOME names no running daemon; run: scripts/with-host.sh $0" >&2
    exit 2
fi

scripts/python-env.sh
PATH=$PWD/target/python/venv/bin:$PATH
# The frameworks bring a dozen plugins, which are slow to load and of which one reports to a service.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
cache=$PWD/target/python/pytest
cd python
exec pytest -p pytest_asyncio.plugin -p pytest_timeout -o cache_dir="$cache" "${select[@]}" "$@"
