#!/usr/bin/env bash
# Fuzzes what the daemon parses from guests, their traffic and exports. It installs what it needs.
# Usage: scripts/fuzz.sh [TARGET]...      all of them by default
#        scripts/fuzz.sh TARGET FILE      runs one saved input again
# FUZZ_SECONDS is the time for each target, 30 by default. An input that fails is saved under fuzz/artifacts.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=${CARGO_TARGET_DIR:-$root/target}/fuzz
seconds=${FUZZ_SECONDS:-30}
if ! [[ $seconds =~ ^[1-9][0-9]*$ ]]; then
    echo "$0: FUZZ_SECONDS must be a whole number above 0" >&2
    exit 2
fi

# For libFuzzer itself.
command -v c++ >/dev/null || "$root/scripts/setup.sh" --fuzz
if [ ! -x "$work/tools/bin/cargo-fuzz" ]; then
    CARGO_PROFILE_DEV_DEBUG=false cargo install cargo-fuzz --version 0.13.1 --locked --debug --root "$work/tools"
fi

# The product's own versions of everything.
cp "$root/Cargo.lock" "$root/fuzz/Cargo.lock"
# The parsers are safe Rust, so a sanitizer would add little but the need for a nightly compiler.
(cd "$root" && "$work/tools/bin/cargo-fuzz" build --dev --sanitizer none --target-dir "$work" parsers)
program=$work/$(rustc --print host-tuple)/debug/parsers

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Takes a target, then libFuzzer's arguments.
fuzz() {
    mkdir -p "$work/corpus/$1" "$root/fuzz/artifacts"
    FUZZ_TARGET=$1 FUZZ_CORPUS=$work/corpus/$1 FUZZ_SCRATCH=$scratch/$1 \
        "$program" -timeout=20 -rss_limit_mb=1024 -artifact_prefix="$root/fuzz/artifacts/$1-" "${@:2}"
}

if [ $# -eq 2 ] && [ -f "$2" ]; then
    fuzz "$@"
    exit
fi

targets=("$@")
[ $# -gt 0 ] || mapfile -t targets < <(env -u FUZZ_TARGET "$program")
[ ${#targets[@]} -gt 0 ] || exit 1
status=0
for target in "${targets[@]}"; do
    if fuzz "$target" -max_total_time="$seconds" -max_len=16384 "$work/corpus/$target" 2>"$scratch/log"; then
        echo "$target: $(tail -n 1 "$scratch/log")"
    else
        tail -n 40 "$scratch/log" >&2
        echo "$target: FAILED"
        status=1
    fi
done
exit $status
