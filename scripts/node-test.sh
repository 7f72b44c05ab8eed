#!/usr/bin/env bash
# Tests E2B's clients from npm against the gateway that E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name.
# They need Node.js 22, which comes from conda-forge unless this machine has it.
# Usage: scripts/node-test.sh
set -euo pipefail
cd "$(dirname "$0")/.."

work=$PWD/target/npm
PATH=$work/conda/bin:$PATH
if ! node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "$0: install Node.js 22 or later, or micromamba" >&2
        exit 1
    fi
    scripts/online.sh "$conda" create --quiet --yes --prefix "$work/conda" --override-channels --channel conda-forge nodejs=22 >&2
    hash -r
fi

mkdir -p "$work/tests"
cp tests/npm/* "$work/tests"
scripts/online.sh npm ci --prefix "$work/tests" --silent --ignore-scripts --no-audit --no-fund
cd "$work/tests"
exec node --test --test-reporter=tap
