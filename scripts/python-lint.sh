#!/usr/bin/env bash
# Checks the style of all Python in the repository, the types of the SDK's and the guests', and that its generated code is current.
# Usage: scripts/python-lint.sh
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/python-env.sh
PATH=$PWD/target/python/venv/bin:$PATH
export RUFF_CACHE_DIR=$PWD/target/python/ruff MYPY_CACHE_DIR=$PWD/target/python/mypy

# Python alone: ruff would also format the samples in Markdown.
ruff=(--config python/pyproject.toml --config 'include = ["*.py", "*.pyi", "**/usr/local/bin/sandtree-*"]' .)
ruff check "${ruff[@]}"
ruff format --check "${ruff[@]}"
scripts/python-generate.sh --check
mypy --config-file python/pyproject.toml python/src
# The guests' libraries are not installed here.
mypy --config-file python/pyproject.toml --python-version 3.13 --ignore-missing-imports --scripts-are-modules \
    --allow-subclassing-any --allow-untyped-calls \
    rootfs/{interpreter,desktop/files}/usr/local/{lib/sandtree/sandtree_*,bin/sandtree-*}
