#!/usr/bin/env bash
# Runs a command against a host of its own, in a temporary home, and removes both afterwards.
# Usage: [HOST=KIND] [RECIPES='NAME...'] scripts/with-host.sh COMMAND [ARGUMENT...]
#
# HOST=container           the default: the container engine, as root, in mount and network namespaces of its own
# HOST=emulated            Firecracker in the emulated host
# HOST=emulated-container  the container engine in the emulated host, for tests that could hurt a host
# HOST=native              Firecracker on this machine's KVM, as root, in such namespaces
#
# None has a route out. RECIPES names the images, beside base, to build before the route goes.
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

scripts=$(dirname "$0")
SANDTREE_BIN=${SANDTREE_BIN:-${CARGO_TARGET_DIR:-$scripts/../target}/debug/sandtree}
if ! found=$(command -v -- "$SANDTREE_BIN"); then
    echo "$0: there is no program $SANDTREE_BIN; run \`cargo build\`, or set SANDTREE_BIN" >&2
    exit 2
fi
SANDTREE_BIN=$(realpath -- "$found")
export SANDTREE_BIN SANDTREE_TEST_HOST=${HOST:-${SANDTREE_TEST_HOST:-container}} SANDTREE_EMULATED_OFFLINE=1
engine=${SANDTREE_TEST_HOST%-container}

case $SANDTREE_TEST_HOST in
emulated | emulated-container)
    # The distribution's own QEMU freezes guests at random.
    PATH=$("$scripts/qemu.sh"):$PATH
    [ "$engine" = "$SANDTREE_TEST_HOST" ] || export SANDTREE_EMULATED_CONTAINERS=1
    ;;
container | native)
    if [ "$(id -u)" -ne 0 ]; then
        exec sudo -E env PATH="$PATH:/usr/sbin" "$0" "$@"
    elif [ -z "${UNSHARED:-}" ]; then
        # shellcheck disable=SC2086 # It is a list.
        "$scripts/online.sh" "$scripts/phase.sh" images "$SANDTREE_BIN" prefetch base ${RECIPES:-}
        # For scripts/online.sh.
        export SANDTREE_OUTER_NETWORK=${SANDTREE_OUTER_NETWORK:-/proc/$$/ns/net}
        UNSHARED=1 unshare --mount --net "$0" "$@"
        exit
    fi
    unset UNSHARED
    [ "$(readlink /proc/self/ns/net)" != "$(readlink "$SANDTREE_OUTER_NETWORK")" ]
    ip link set lo up
    ;;
*)
    echo "$0: there is no kind of host $SANDTREE_TEST_HOST" >&2
    exit 2
    ;;
esac

SANDTREE_HOME=$(mktemp -d -t sandtree-home.XXXXXX)
export SANDTREE_HOME
if [ -n "${SANDTREE_OUTER_NETWORK:-}" ]; then
    # Tests name their own name servers and authorities there.
    mount -t tmpfs changes "$SANDTREE_HOME"
    mkdir "$SANDTREE_HOME"/{upper,work}
    mount -t overlay -o "lowerdir=/etc,upperdir=$SANDTREE_HOME/upper,workdir=$SANDTREE_HOME/work" overlay /etc
    umount --lazy "$SANDTREE_HOME"
fi
# These would point the command at somebody's real daemon.
unset SANDTREE_URL SANDTREE_TOKEN

# Those that could not be paused outlive their daemon. The cgroup of this home's is named after its store.
end_sandboxes() {
    local store=$SANDTREE_HOME/data name cgroup
    [ ! -d "$store/pool" ] || store=$store/pool
    name=$(stat -c '%d %i' "$store" 2>/dev/null | xargs -r printf 'sandtree-%x-%x') || return 0
    for cgroup in /sys/fs/cgroup{,/unified}/"$name"; do
        if [ -e "$cgroup/cgroup.kill" ]; then
            echo 1 >"$cgroup/cgroup.kill"
            timeout 60 sh -c "until grep -q 'populated 0' $cgroup/cgroup.events; do sleep 0.1; done"
        fi
    done
    find /sys/fs/cgroup/{,*/}"$name" -depth -type d -delete 2>/dev/null || true
}

finish() {
    local status=$? log
    trap '' INT TERM HUP
    if [ "$status" -ne 0 ]; then
        for log in "$SANDTREE_HOME"/logs/*.log; do
            if [ -s "$log" ]; then
                printf '\n--- the end of %s\n' "${log##*/}"
                tail -n 60 "$log"
            fi >&2 || true
        done
    fi
    if "$SANDTREE_BIN" down --force; then
        [ -z "${SANDTREE_OUTER_NETWORK:-}" ] || end_sandboxes
        # The daemon leaves its pool mounted.
        findmnt -lno TARGET | while IFS= read -r target; do
            case $target in "$SANDTREE_HOME"/*) umount --lazy "$target" 2>/dev/null || true ;; esac
        done
        rm -rf --one-file-system "$SANDTREE_HOME"
    else
        echo "$0: the host in $SANDTREE_HOME did not stop" >&2
        [ "$status" -ne 0 ] || status=1
    fi
    exit "$status"
}
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# Any free ports: the default ones may be a real daemon's, and nothing may depend on them.
mkdir -m 700 "$SANDTREE_HOME/run"
printf 0 | tee "$SANDTREE_HOME"/run/last-{gateway,agent}-port >"$SANDTREE_HOME/run/last-port"
printf '[daemon]\npool_gib = %s\ntenants_may_share_kernel = true\n' "${POOL_GIB:-6}" >"$SANDTREE_HOME/config.toml"
"$scripts/phase.sh" "start of a host" "$SANDTREE_BIN" up --engine "$engine"
"$@"
