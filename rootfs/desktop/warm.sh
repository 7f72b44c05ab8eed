#!/bin/sh
# Runs as root before the template's start command, after python's.
set -eu

# Xvfb makes it only as root.
install -d -m 1777 /tmp/.X11-unix
python3 -m compileall -q /usr/local/lib/sandtree/sandtree_desktop
