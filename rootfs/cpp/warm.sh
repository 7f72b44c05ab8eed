#!/bin/sh
# Runs as root before the template's snapshot, so that sandboxes start with the compiler in memory.
set -eu

folder=$(mktemp -d)
cd "$folder"
printf '%s\n' '#include <cstdio>' 'int main() { std::puts(""); }' >main.cpp
g++ -O2 main.cpp
cd /
rm -rf "$folder"
