#!/bin/sh
# Runs as root before the snapshot of a template whose image was imported. Images are used unmodified and may hold
# very little, so this adds the account `user` with the shell's own commands where it can.
set -eu

# has FILE FIELD VALUE: whether a line of FILE has VALUE as its name (FIELD name) or number (FIELD id).
has() {
    [ -f "$1" ] || return 1
    while IFS=: read -r name _ id _ || [ -n "$name" ]; do
        case $2 in
        name) [ "$name" != "$3" ] || return 0 ;;
        id) [ "$id" != "$3" ] || return 0 ;;
        esac
    done <"$1"
    return 1
}

# append FILE LINE: also where the file's last line has no end.
append() {
    if [ -s "$1" ] && [ -n "$(tail -c 1 "$1")" ]; then echo >>"$1"; fi
    echo "$2" >>"$1"
}

mkdir -p /etc /home
if ! has /etc/passwd name user; then
    uid=1000
    while has /etc/passwd id "$uid" || has /etc/group id "$uid"; do uid=$((uid + 1)); done
    shell=/bin/sh
    if [ -x /bin/bash ]; then shell=/bin/bash; fi
    append /etc/passwd "user:x:$uid:$uid::/home/user:$shell"
    has /etc/group name user || append /etc/group "user:x:$uid:"
    if [ -f /etc/shadow ]; then append /etc/shadow 'user:!:::::::'; fi
    mkdir -p /home/user
    chown "$uid:$uid" /home/user
    if [ -d /etc/sudoers.d ]; then
        printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
        chmod 0440 /etc/sudoers.d/user
    fi
elif [ ! -d /home/user ]; then
    mkdir /home/user
    chown user /home/user
fi

for program in bash cat env ls mkdir ps rm sleep python3; do
    "$program" --version </dev/null >/dev/null 2>&1 || true
done
