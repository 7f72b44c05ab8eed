#!/usr/bin/env bash
# Fails if the CLI without its feature `server` depends on any of Sandtree's crates but the client's.
set -euo pipefail
cd "$(dirname "$0")/.."

crates=$(cargo tree --locked --package sandtree --no-default-features --edges normal,build --prefix none)
if grep '^sandtree-' <<<"$crates" | grep -Ev '^sandtree-(client|files|progress|proto) ' >&2; then
    echo "the CLI needs these crates even without its feature \`server\`" >&2
    exit 1
fi
