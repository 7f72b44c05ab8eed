#!/bin/sh
# Runs in the emulated host, which has no route out. Makes a namespace that holds every address that the tests aim
# at, and starts the servers in it, from the image in $1.
set -eu
cd $SCRATCH/internet
v4='198.51.100.2 10.99.0.2 169.254.99.2 169.254.169.254'
v6='2001:db8::2 fd00:99::2'

if [ "${2-}" = inside ]; then
    mkdir -p root
    mount -t squashfs -o ro "$1" root
    mount -o bind . root/tmp
    mount -o bind /dev root/dev
    # The daemon reads the host's authorities once, so all tests share one.
    # shellcheck disable=SC2016 # the inner shell expands it
    [ -e server.pem ] || chroot root sh -ec '
        cd /tmp
        new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30"
        $new -subj /CN=authority -addext keyUsage=keyCertSign -keyout authority.key -out authority.pem
        $new -subj /CN=server -CA authority.pem -CAkey authority.key -addext basicConstraints=CA:false \
            -addext subjectAltName=DNS:www.test,DNS:other.test,DNS:api.test -keyout server.key -out server.pem'
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
    touch entered
    until [ -e moved ]; do sleep 0.05; done
    ip link set lo up
    ip link set veth0 up
    for address in $v4 $v6; do ip address add "$address" dev veth0; done
    ip route add default dev veth0
    ip -6 route add 2001:db8::1 dev veth0
    exec chroot root python3 /tmp/servers.py
fi

await() {
    until [ -e "$1" ]; do
        kill -0 "$servers" || { cat log >&2 && exit 1; }
        sleep 0.05
    done
}

rm -f entered moved seen
unshare -n -m sh internet.sh "$1" inside >log 2>&1 &
servers=$!
# A server on every address of the host itself.
httpd -f -p 7000 -h $SCRATCH/internet &
echo "$servers $!" >pids
await entered
ip link add internet type veth
ip link set veth0 netns "$servers"
echo 0 >/proc/sys/net/ipv6/conf/internet/accept_dad
ip link set internet up
ip address add 198.51.100.1 dev internet
ip address add 2001:db8::1 dev internet
for address in $v4 $v6; do ip route add "$address" dev internet; done
touch moved
await seen
mkdir -p /etc/ssl/certs
cp authority.pem /etc/ssl/certs/ca-certificates.crt
printf 'nameserver 198.51.100.2\nsearch searched.test\n' >/etc/resolv.conf
