#!/bin/sh
# Runs last for every recipe, outside the image, whose root is $1. Removes what the building machine left.
set -eu
cd "$1"

rm -f etc/resolv.conf etc/hostname etc/hosts etc/machine-id var/lib/dbus/machine-id
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/apt/apt.conf.d/*proxy*
: >etc/resolv.conf
echo sandbox >etc/hostname
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >etc/hosts
# A keyring that was named for the build has a path on the building machine. The image has its own copy.
sed -i 's/ \[[^]]*signed-by=[^]]*\]//' etc/apt/sources.list
find var/log -type f -delete
# As in distributions' own container images, there are no manuals or translations. Licences stay.
find usr/share/doc usr/share/info usr/share/locale usr/share/man ! -type d ! -name copyright ! -xtype d -delete
