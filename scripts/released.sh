#!/usr/bin/env bash
# Extracts the released commit into target/released, for the tests that later versions keep its promises.
# Usage: scripts/released.sh [--build]          (--build also puts its programs in target/released/bin, once)
set -euo pipefail
cd "$(dirname "$0")/.."

commit=5836eea5f2cec1eaeeeb71133bdcc16300cee0f9
released=$PWD/target/released

if [ $# -gt 1 ] || [ "${1:---build}" != --build ]; then
    echo "usage: $0 [--build]" >&2
    exit 2
fi

mkdir -p target
# Two test runs may get here at once.
exec 9>"$released.lock"
flock 9

if [ "$(cat "$released/commit.stamp" 2>/dev/null)" != "$commit" ]; then
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "$0: this checkout lacks the released commit $commit. In a shallow clone, run: git fetch --unshallow" >&2
        exit 1
    fi
    rm -rf "$released"
    mkdir "$released"
    git archive "$commit" | tar --extract --directory "$released"
    echo "$commit" >"$released/commit.stamp"
fi

if [ $# -eq 1 ] && [ ! -d "$released/bin" ]; then
    # A quick test run must not wait for the build.
    exec 9>"$released.build.lock"
    flock 9
    cd "$released"
    [ ! -d bin ] || exit 0
    echo "Building the released programs in $released" >&2
    cargo build --locked --package sandtree --target-dir target
    # The folder gets its name last, so that an interrupted run leaves none with a program missing.
    mkdir -p target/bin
    cp target/debug/sandtree target/debug/sandtree-guest target/bin
    mv target/bin bin
    rm -rf target
fi
