#!/bin/sh
# Runs as root before the template's snapshot, so that sandboxes start with the compiler in memory.
set -eu

folder=$(mktemp -d)
cd "$folder"
echo 'class Main { public static void main(String[] arguments) {} }' >Main.java
javac -J-XX:+UseSerialGC -J-XX:TieredStopAtLevel=1 -J-XX:SharedArchiveFile=/var/cache/javac.jsa -proc:none Main.java
java Main
cd /
rm -rf "$folder"
