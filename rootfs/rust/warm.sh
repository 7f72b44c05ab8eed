#!/bin/sh
# Runs as root before the template's snapshot, so that sandboxes start with the compiler in memory.
set -eu

folder=$(mktemp -d)
cd "$folder"
echo 'fn main() { println!("{:?}", vec![1]); }' >main.rs
rustc -C opt-level=1 -C strip=debuginfo main.rs
cd /
rm -rf "$folder"
