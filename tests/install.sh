#!/usr/bin/env bash
# Installs Sandtree with `cargo install`, from a path or from a git URL, removes the source, and runs the demo.
# It tests the last commit, not the working tree.
# Usage: tests/install.sh path|git
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$checkout/scripts/demo.sh" "$scratch"
git clone --quiet --no-checkout "$checkout" "$scratch/source"
git -C "$scratch/source" checkout --quiet -B main "$(git -C "$checkout" rev-parse HEAD)"
cd "$scratch"

# The dev profile is optimised too. The build folder is a separate one, because Cargo moves the programs out of it, and
# other tests may be using the checkout's.
install=(cargo install --quiet --locked --debug --target-dir "${CARGO_TARGET_DIR:-$checkout/target}/install")
case ${1-} in
path) "${install[@]}" --root installed --path source/crates/cli ;;
git)
    "${install[@]}" --root installed --git "file://$scratch/source" --branch main sandtree
    # Cargo keeps a checkout of its own.
    find "${CARGO_HOME:-$HOME/.cargo}"/git/{checkouts,db} -maxdepth 1 -name 'source-*' -newer demo.sh -exec rm -rf {} +
    ;;
*)
    echo "usage: $0 path|git" >&2
    exit 2
    ;;
esac
rm -rf source

SANDTREE_BIN=$scratch/installed/bin/sandtree "$checkout/scripts/with-host.sh" ./demo.sh
