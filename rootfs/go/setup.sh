#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# A build cache would not do for the standard library: Go drops what has lain in one for five days.
HOME=/tmp/go GODEBUG=installgoroot=all go install std
rm -rf /tmp/go
# Or each compilation would write counters in the home folder.
runuser -u user -- env HOME=/home/user go telemetry off
