#!/bin/sh
# Runs as root before the template's snapshot, so that sandboxes start with these programs in memory.
set -eu

bash -lc true
for program in cat chmod cp date dd env find grep head id ls mkdir mv rm sed seq sha256sum sleep sort stat tail \
    tar touch tr wc; do
    env "$program" --version >/dev/null
done
ps ax >/dev/null
sudo -u user true
python3 -c 'import hashlib, json, os, random, re, subprocess, time'
