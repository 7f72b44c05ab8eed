#!/bin/sh
# Runs as root inside the image, once its packages are installed.
set -eu

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# It is every command's default folder, whoever the command runs as.
chmod 0755 /home/user
# Sandboxes are named after their ids, which sudo must not wait to resolve.
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user

# So what programs keep in /run shows in no diff, and is gone after a cold boot.
echo 'tmpfs /run tmpfs defaults 0 0' >/etc/fstab

# A sandbox is disposable, so `pip install` needs no virtual environment.
printf '%s\n' '[global]' 'break-system-packages = true' >/etc/pip.conf

# The image is read-only, so whatever is not compiled now is compiled again in every sandbox.
# A package may hold a file that is not meant to compile, such as a template, which is no reason to have no image.
python3 -m compileall -q /usr/lib/python3* || true
