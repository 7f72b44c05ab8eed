#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# A build cache would not do for the standard library: Go drops what has lain in one for five days.
HOME=/tmp/go GODEBUG=installgoroot=all go install std
# Or each compilation would write counters in the home folder. Go has them since 1.23.
if HOME=/tmp/go go help telemetry >/dev/null 2>&1; then
    runuser -u user -- env HOME=/home/user go telemetry off
fi
rm -rf /tmp/go
