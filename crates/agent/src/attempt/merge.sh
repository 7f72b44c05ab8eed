#!/bin/sh
# Merges the work of subtasks into the folder.
# The repository is one of our own, so the project needs none, and its history stays as it is.
# Usage: merge.sh base        records the folder, with the files that standard input names even if git ignores them
#        merge.sh NAME BYTES  merges the base without the patch in the first BYTES of standard input, and with the rest
set -eu
export GIT_DIR=/var/tmp/sandtree-merge GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null
export GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@localhost GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@localhost

if [ "$1" = base ]; then
    rm -rf "$GIT_DIR"
    git init --quiet --template=
    mkdir -p "$GIT_DIR/info"
    echo '* -text -filter -ident' >"$GIT_DIR/info/attributes"
    git add --all
    # If this fails, as for a path in a nested repository, the merges that need these files say so.
    git update-index --add -z --stdin || true
    git commit --quiet --allow-empty --message base
    git tag base
    exit
fi
cat >"$GIT_DIR/patches"
head -c "$2" "$GIT_DIR/patches" >"$GIT_DIR/undone"
tail -c "+$(($2 + 1))" "$GIT_DIR/patches" >"$GIT_DIR/done"
apply() { [ ! -s "$1" ] || git apply --cached --whitespace=nowarn "$@"; }
tree=$(export GIT_INDEX_FILE="$GIT_DIR/side" && git read-tree base && apply "$GIT_DIR/undone" --reverse &&
    apply "$GIT_DIR/done" && git write-tree)
git tag "$1" "$(git commit-tree -p base -m "$1" "$tree")"
if ! git merge --quiet --no-edit "$1"; then
    git add --all
    git commit --quiet --allow-empty --message conflict
    exit 1
fi
