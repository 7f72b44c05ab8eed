#!/bin/sh
# Merges the patch on standard input, which was made against the folder as it was at the first call.
# The repository is one of our own, so the project needs none, and its history stays as it is.
# Usage: merge.sh NAME first|next
set -eu
export GIT_DIR=/var/tmp/sandtree-merge GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null
export GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@localhost GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@localhost

if [ "$2" = first ]; then
    rm -rf "$GIT_DIR"
    git init --quiet --template=
    mkdir -p "$GIT_DIR/info"
    echo '* -text -filter -ident' >"$GIT_DIR/info/attributes"
    git add --all
    git commit --quiet --allow-empty --message base
    git tag base
fi
tree=$(export GIT_INDEX_FILE="$GIT_DIR/side" && git read-tree base && git apply --cached --whitespace=nowarn - && git write-tree)
git tag "$1" "$(git commit-tree -p base -m "$1" "$tree")"
if ! git merge --quiet --no-edit "$1"; then
    git add --all
    git commit --quiet --allow-empty --message conflict
    exit 1
fi
