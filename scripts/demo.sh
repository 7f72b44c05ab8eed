#!/usr/bin/env bash
# Shows Sandtree's main job with timings: snapshot a machine, wreck it, roll it back, and fork it.
# Every claim is checked. The daemon must be up; SANDTREE_BIN names the program.
set -euo pipefail

sandtree=${SANDTREE_BIN:-sandtree}
label="demo=$$-$RANDOM"
scratch=$(mktemp -d)

# Keeps a random word and a count in memory only, and tells them to whoever calls.
counter='
import os, socket
word, count = os.urandom(4).hex(), 0
server = socket.create_server(("127.0.0.1", 7000))
while True:
    caller, _ = server.accept()
    with caller:
        count += int(caller.recv(32))
        caller.sendall(f"{os.getpid()} {word} {count}\n".encode())
'

# By label, so that what an interrupted step made goes too.
clean_up() {
  local status=$?
  "$sandtree" rm --label "$label" || status=1
  "$sandtree" snapshots rm --label "$label" || status=1
  rm -rf "$scratch"
  exit "$status"
}
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

fail() {
  echo "demo: not true: $1" >&2
  exit 1
}

# claim WHAT ACTUAL EXPECTED
claim() {
  [[ $2 == "$3" ]] || fail "$1 (expected '$3', got '$2')"
  echo "    ok: $1"
}

# step TITLE ARGS...: times `sandtree ARGS...`, and leaves its output in $out.
step() {
  local title=$1 start=${EPOCHREALTIME//[!0-9]/}
  shift
  out=$("$sandtree" "$@")
  printf '%-62s %6d ms\n' "$title" $(((${EPOCHREALTIME//[!0-9]/} - start) / 1000))
}

# add SANDBOX N: adds to the count, and prints the counter's process id, word and count.
add() {
  # shellcheck disable=SC2016 # The sandbox's shell expands it.
  "$sandtree" exec "$1" --timeout 120 -- bash -c 'exec 3<>/dev/tcp/127.0.0.1/7000 && echo "$1" >&3 && cat <&3' - "$2"
}

# A file call needs no program in the sandbox.
exists() {
  if "$sandtree" files stat "$1" >/dev/null 2>"$scratch/error"; then
    echo yes
  elif grep -qiE 'no such file|not found|not exist' "$scratch/error"; then
    echo no
  else
    cat "$scratch/error"
  fi
}

step "Create a sandbox" create --label "$label"
box=$out
step "Start a process that counts in memory" exec "$box" -d -- python3 -c "$counter"
process=$out
deadline=$((SECONDS + 120))
until answer=$(add "$box" 41 2>"$scratch/error"); do
  ((SECONDS < deadline)) || fail "the counter answers ($(cat "$scratch/error"))"
  sleep 0.2
done
read -r pid word count <<<"$answer"
claim "process $pid has counted to 41" "$count" 41
programs=$("$sandtree" exec "$box" -- ls /usr/bin)

step "Snapshot it" snapshot "$box"
snapshot=$out
claim "it counts on, to 1041" "$(add "$box" 1000)" "$pid $word 1041"

claim "commands run in the sandbox" "$("$sandtree" exec "$box" -- cat /proc/sys/kernel/hostname)" "$box"
step "Delete /usr/bin" exec "$box" --user root -- rm -rf /usr/bin
claim "/usr/bin is gone" "$(exists "$box:/usr/bin")" no
status=0
"$sandtree" exec "$box" -- sh -c true 2>/dev/null || status=$?
claim "not even a shell runs" "$status" 127
step "Kill the process" commands kill "$box" "$process"
claim "process $pid is gone" "$(exists "$box:/proc/$pid")" no

step "Roll back" rollback "$box" "$snapshot"
claim "all $(wc -l <<<"$programs") programs are back" "$("$sandtree" exec "$box" -- ls /usr/bin)" "$programs"
claim "the same process counts on from the snapshot's 41, to 42" "$(add "$box" 1)" "$pid $word 42"

step "Fork four children" fork "$box" -n 4
mapfile -t children <<<"$out"
claim "there are four" "${#children[@]}" 4
for n in 1 2 3 4; do
  add "${children[n - 1]}" $((n * 100)) >/dev/null
  echo "child $n" | "$sandtree" cp - "${children[n - 1]}:name"
done
for n in 1 2 3 4; do
  child=${children[n - 1]}
  claim "child $n has its own count, $((n * 100 + 42)), and its own file" \
    "$(add "$child" 0), $("$sandtree" cp "$child:name" -)" "$pid $word $((n * 100 + 42)), child $n"
done
claim "the parent still has 42, and no such file" "$(add "$box" 0), $(exists "$box:name")" "$pid $word 42, no"

step "Remove all five" rm "$box" "${children[@]}"
left=$("$sandtree" ls --label "$label" | awk 'NR > 1 { print $1 }')
claim "none is left" "$left" ""
