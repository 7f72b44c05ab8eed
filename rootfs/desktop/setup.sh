#!/bin/sh
# Runs as root inside the image, after python's.
set -eu

# These two are only unpacked. They depend on Node.js and hundreds of its packages, and use none of that to run.
downloads=$(mktemp -d)
chown _apt "$downloads"
(cd "$downloads" && apt-get -q download jupyterlab novnc)
for package in "$downloads"/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x -C / --keep-directory-symlink --exclude=./usr/share/nodejs
done
rm -r "$downloads"
python3 -m compileall -q /usr/lib/python3/dist-packages/jupyterlab
ln -s vnc.html /usr/share/novnc/index.html
