#!/bin/sh
# The emulated host's first process. It stays a shell, which reaps orphans while it waits.
set -eu
export PATH=/usr/bin:/sbin:/bin HOME=/tmp

if [ "${1-}" != moved ]; then
    /bin/busybox --install -s /bin
    # The jailer's pivot_root fails on the kernel's own first mount. A bind mount of that tmpfs will do, and copies nothing.
    mkdir /new
    mount -o bind / /new
    cd /new
    mount -o move . /
    exec chroot . /init moved
fi

power_off() {
    set +e
    kill -KILL -1 2>/dev/null
    sync
    # Killed VMs hold their files for a moment longer.
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        awk '$2 ~ "^/var/lib/sandtree" { print $2 }' /proc/mounts | sort -r | xargs -r umount 2>/dev/null && break
        sleep 0.5
    done
    poweroff -f
}
trap power_off EXIT

mkdir -p /proc /sys /run /tmp /var/lib/sandtree
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts
mount -t devpts devpts /dev/pts
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/mounts /etc/mtab
echo 'root:x:0:0::/tmp:/bin/sh' >/etc/passwd
echo 'root:x:0:' >/etc/group
for module in /modules/*.ko; do
    insmod "$module"
done
rm -r /modules

ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
if grep -q sandtree.online=1 /proc/cmdline; then
    ip route add default via 10.0.2.2
    echo 'nameserver 10.0.2.3' >/etc/resolv.conf
fi

mount -t xfs -o discard,noatime /dev/vda /var/lib/sandtree
if grep -q sandtree.grow=1 /proc/cmdline; then
    xfs_growfs /var/lib/sandtree >/dev/null
fi

# shellcheck disable=SC3045 # busybox has it
ulimit -n 1048576
sandtree host-role emulated-init
