#!/usr/bin/env bash
# Runs one phase of a make target, and prints how long it took.
# Usage: scripts/phase.sh TITLE COMMAND [ARGUMENT...]
title=$1
shift
"$@"
status=$?
printf '== %s: %s in %d:%02d\n' "$title" "$([ "$status" -eq 0 ] && echo finished || echo FAILED)" \
    $((SECONDS / 60)) $((SECONDS % 60)) >&2
exit "$status"
