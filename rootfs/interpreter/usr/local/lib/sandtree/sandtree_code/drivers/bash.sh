#!/bin/bash
# Sources each cell into this shell. The loop is in no function, so what a cell declares is global.
# shellcheck disable=SC2016,SC2043,SC2317

exec 61<&3 62>&4 3<&- 4>&- 5<&-
__sandtree_running='' __sandtree_seeded='' __sandtree_host=''

# Returns from every function and sourced file, up to the loop. The first cause gives the cell's status.
__sandtree_unwind() {
    [[ $__sandtree_running && ! $__sandtree_status ]] || return 0
    __sandtree_status=$1
    set +e -T
    trap '((${#BASH_SOURCE[@]} == 1)) || return 0' DEBUG
}

# What `set -e` would end is the cell, and not the shell.
__sandtree_failed() {
    ((BASH_SUBSHELL == 0)) || return 0
    [[ ${BASH_SOURCE[1]} != /dev/fd/60 || $__sandtree_status ]] || __sandtree_line=${BASH_LINENO[0]}
    [[ $- != *e* ]] || __sandtree_unwind "$1"
}

exit() {
    local status=${1-$?}
    ((BASH_SUBSHELL == 0)) || builtin exit "$status"
    [[ $status =~ ^-?[0-9]+$ ]] || status=2
    __sandtree_line=${BASH_LINENO[0]}
    __sandtree_unwind "$status"
}

__sandtree_read() {
    IFS= TMOUT=0 builtin read -r -d '' -u 61 __sandtree_field || builtin exit 0
}

# A fork or a new sandbox has a new host name, and a rollback keeps the old one. Bash has no way to see an assignment
# to RANDOM, so the code's text is searched for one.
__sandtree_reseed_in_fork() {
    local before=$__sandtree_host noise
    IFS= TMOUT=0 builtin read -r __sandtree_host </proc/sys/kernel/hostname
    if [[ $__sandtree_host != "$before" && ! $__sandtree_seeded ]]; then
        # Bash has SRANDOM only since 5.1.
        IFS= TMOUT=0 builtin read -r noise </proc/sys/kernel/random/uuid
        RANDOM=$((16#${noise:0:8}))
    fi
    local assignment=$'([;&|({\n]|[^[:alnum:]_](export|declare|then|else|do) )[ \t]*RANDOM='
    # In a subshell, which keeps the code's BASH_REMATCH.
    # shellcheck disable=SC2234
    if [[ $__sandtree_field == *RANDOM=* ]] && ([[ ";$__sandtree_field" =~ $assignment ]]); then
        __sandtree_seeded=yes
    fi
}

trap : INT
builtin printf '{"ready": {}}\n' >&62
while __sandtree_read; do
    case $__sandtree_field in
        '') ;;
        *=*) export -- "${__sandtree_field?}" 2>/dev/null; continue ;;
        *) unset -v -- "$__sandtree_field" 2>/dev/null; continue ;;
    esac
    __sandtree_read
    __sandtree_reseed_in_fork
    if [[ ${SANDTREE_SCRIPT-} ]]; then
        # A script looks at $0, sets traps and calls exec, so it gets a shell of its own.
        __sandtree_script=$(mktemp --suffix=.sh)
        builtin printf %s "$__sandtree_field" >"$__sandtree_script"
        __sandtree_field='env -u SANDTREE_SCRIPT bash "$__sandtree_script" && :'
    fi
    __sandtree_status='' __sandtree_line=0
    set -E
    trap '__sandtree_unwind 130' INT
    trap '{ __sandtree_failed $?; } 2>/dev/null' ERR
    # A stray `break` leaves this loop, and not the other.
    for __sandtree_running in yes; do
        # shellcheck source=/dev/null
        builtin source /dev/fd/60 60<<<"$__sandtree_field" 61<&- 62>&-
    done
    { __sandtree_last=$? __sandtree_running=''; set +euxvT; } 2>/dev/null
    trap - DEBUG ERR
    trap : INT
    __sandtree_status=$((${__sandtree_status:-$__sandtree_last} & 255))
    if ((__sandtree_status == 0)); then
        builtin printf '{"done": {}}\n'
    else
        builtin printf '{"done": {"exit_code": %d, "error": {"line": %d}}}\n' "$__sandtree_status" "$__sandtree_line"
    fi >&62
done
