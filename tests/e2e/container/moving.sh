#!/usr/bin/env bash
# Uses a new home on the emulated engine, and then moves it to the container engine. $1 is the folder of the scripts.
set -euo pipefail

sandtree() { "$SANDTREE_BIN" "$@"; }
finish() {
    sandtree down --force >&2
    umount --lazy "$SANDTREE_HOME/data/pool" 2>/dev/null || true
}
trap finish EXIT

PATH=$("$1/qemu.sh"):$PATH
mkdir -m 700 "$SANDTREE_HOME"
printf '[emulated]\ndisk_gib = 8\n' >"$SANDTREE_HOME/config.toml"
sandtree up --engine emulated >&2

box=$(sandtree create --network www.test,198.51.100.1)
for url in www.test other.test 198.51.100.1:7000/pids; do
    sandtree exec "$box" -- sh -c "echo \$(curl -sf http://$url || echo refused)"
done
sandtree exec "$(sandtree create --cold --from "$(sandtree snapshots import container)")" -- cat note

sandtree exec "$box" -- sh -c 'echo from a VM > note'
snapshot=$(sandtree snapshot "$box")
sandtree snapshots export "$snapshot" vm >&2
sandtree down >&2

sandtree up --engine container --move-from "$SANDTREE_HOME" >&2
sandtree resume "$box" >&2
sandtree exec "$box" -- cat note
sandtree exec "$(sandtree create --cold --from "$snapshot")" -- cat note
