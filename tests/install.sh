#!/usr/bin/env bash
# Installs Sandtree with `cargo install`, from a path and from a git URL, removes the source, and runs the demo.
# It tests the last commit, not the working tree.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$checkout"/scripts/{demo,with-host}.sh "$scratch"
git clone --quiet --no-checkout "$checkout" "$scratch/source"
git -C "$scratch/source" checkout --quiet -B main "$(git -C "$checkout" rev-parse HEAD)"
cd "$scratch"

# The dev profile is optimised too, and sharing the checkout's build folder saves compiling the dependencies again.
install=(cargo install --quiet --locked --debug --target-dir "${CARGO_TARGET_DIR:-$checkout/target}")
"${install[@]}" --root from-path --path source/crates/cli
"${install[@]}" --root from-git --git "file://$scratch/source" --branch main sandtree
rm -rf source
# Cargo keeps a checkout of its own.
find "${CARGO_HOME:-$HOME/.cargo}"/git/{checkouts,db} -maxdepth 1 -name 'source-*' -newer demo.sh -exec rm -rf {} +

for root in from-path from-git; do
    echo "--- the demo, installed $root"
    SANDTREE_BIN=$scratch/$root/bin/sandtree ./with-host.sh ./demo.sh
done
