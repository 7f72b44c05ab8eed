#!/usr/bin/env bash
# Runs a command in a new sandbox with no SDK. The daemon serves reflection, so grpcurl needs no .proto files.
set -euo pipefail

# Prints the string values of a JSON field. jq does this better, if you have it.
field() { grep -o "\"$1\": *\"[^\"]*\"" | cut -d '"' -f 4; }

saved=${SANDTREE_HOME:-$HOME/.sandtree}/client.json
if [ -z "${SANDTREE_URL:-}" ]; then
    SANDTREE_URL=$(field url <"$saved")
    SANDTREE_TOKEN=${SANDTREE_TOKEN:-$(field token <"$saved")}
fi
export SANDTREE_TOKEN=${SANDTREE_TOKEN:?set it to a token for SANDTREE_URL}
address=${SANDTREE_URL#http://}

call() {
    # grpcurl reads the token from the environment itself, which keeps it out of `ps`.
    # shellcheck disable=SC2016
    no_proxy='*' NO_PROXY='*' grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${SANDTREE_TOKEN}' \
        -d "$2" "${address%/}" "sandtree.v1.$1"
}

id=$(call SandboxService/CreateSandbox '{"template": "base"}' | field id)
trap 'call SandboxService/DeleteSandbox "{\"sandbox_id\": \"$id\"}" >/dev/null' EXIT

# The answer is a stream of events, and JSON carries bytes as base64.
call CommandService/RunCommand '{"sandbox_id": "'"$id"'", "spec": {"argv": ["echo", "Hello from a microVM"]}}' |
    field data | base64 -d
