#!/usr/bin/env bash
# Makes the tests' images with umoci, in the OCI layout `layout` of the current folder, and the archive `caps.tar`.
# Usage: images.sh [COUNT MIB], which adds `task-1` to `task-COUNT` on one base of MIB random mebibytes.
set -euo pipefail
[ "$(id -u)" = 0 ] || exec sudo "$0" "$@"
PATH=$PATH:/usr/sbin:/sbin
trap 'rm -rf bundle piece other; chown -R --reference=. .' EXIT

# Makes the image $2 from the image $1 and what the script $3 does to its files.
layer() {
    umoci unpack --image "layout:$1" bundle
    (cd bundle/rootfs && bash -euc "$3")
    umoci repack --image "layout:$2" bundle
    rm -rf bundle
}

umoci init --layout layout
umoci new --image layout:empty
layer empty bare 'cp /bin/busybox echo'
layer empty busybox '
    mkdir bin etc && mkdir -m 1777 tmp && cp /bin/busybox bin
    bin/busybox --list | grep -vx busybox | xargs -I NAME ln -s busybox bin/NAME
    printf "root:x:0:0::/root:/bin/sh\napp:x:1234:4321::/home/app:/bin/sh\n" > etc/passwd
    printf "root:x:0:\napp:x:4321:\nextra:x:77:app\n" > etc/group'
layer busybox app 'mkdir -p data/kept data/replaced data/gone && touch data/{kept,replaced,gone}/old data/kept/removed'
layer app app '
    rm -r data/gone data/kept/removed
    echo linked > data/one && ln data/one data/two && chown 1234:77 data/one && chmod 640 data/one
    mkdir suid caps && cp /usr/bin/id suid && chmod 4755 suid/id
    ldd suid/id | grep -o "/[^ ]*" | xargs cp -L --parents -t .
    cp bin/busybox caps/grep && setcap cap_net_raw+ep caps/grep'
mkdir piece && touch piece/new
umoci insert --image layout:app --opaque piece /data/replaced
umoci config --image layout:app --config.user app --config.workingdir /data --config.env GREETING='two words' \
    --config.entrypoint sh --config.entrypoint -c --config.cmd 'echo entered > /tmp/entered; sleep 9999'

# A layer that is new each time.
mkdir other && head -c 16 /dev/urandom >other/random && ln -s "../$(printf %0200d 0)" other/long
umoci insert --image layout:busybox --tag links other /links
# These capabilities are stored as a line feed.
cp /bin/busybox other/grep && setcap cap_dac_override,cap_fowner+ep other/grep
tar --xattrs --xattrs-include='*' -cf caps.tar -C other grep

if [ $# = 2 ]; then
    head -c "$2M" /dev/urandom >piece/new
    umoci insert --image layout:busybox --tag base piece /base
    for number in $(seq "$1"); do
        { echo "$number" && head -c 1M /dev/urandom; } >piece/new
        umoci insert --image layout:base --tag "task-$number" piece /task
    done
fi
