#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# Or the first plot of every sandbox would search for fonts.
runuser -u user -- env HOME=/home/user python3 -c 'import matplotlib.font_manager'
