#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# On Ubuntu, only names such as `rustc-1.85` are on the path.
if ! command -v rustc >/dev/null; then
    ln -s /usr/lib/rust-*/bin/* /usr/local/bin
fi
