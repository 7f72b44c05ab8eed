#!/usr/bin/env bash
# Writes the SDK's generated code after a change to proto/ or to python/src/sandtree/_async/, or checks that it is current.
# Usage: scripts/python-generate.sh [--check]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/python-env.sh
exec target/python/venv/bin/python python/tools/generate.py "$@"
