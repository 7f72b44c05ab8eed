#!/bin/sh
# Runs as root before the template's snapshot, so that sandboxes start with the compiler in memory.
set -eu

folder=$(mktemp -d)
cd "$folder"
printf '%s\n' 'package main' 'import "fmt"' 'func main() { fmt.Println() }' >main.go
HOME=$folder go build -ldflags='-s -w' main.go
cd /
rm -rf "$folder"
