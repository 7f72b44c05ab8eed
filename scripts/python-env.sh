#!/usr/bin/env bash
# Makes or refreshes target/python/venv: the SDK, editable, with pinned test dependencies, protoc and grpcurl.
# Usage: scripts/python-env.sh          (PYTHON picks the interpreter, 3.11 or later)
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
venv=$PWD/target/python/venv
mkdir -p target/python
# The linters and the tests may both get here at once.
exec 9>target/python/lock
flock 9

make_venv() {
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "$0: the SDK needs Python 3.11 or later; set PYTHON to one" >&2
        exit 1
    fi
    echo "Making $venv" >&2
    "$python" -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --no-deps --requirement python/requirements-dev.txt
    # Apart from the rest, since it pins an older protobuf than the tests should run on.
    "$venv/bin/pip" install --quiet --no-deps --target "$venv/protoc" grpcio-tools==1.71.2
}

install_sdk() {
    "$venv/bin/pip" install --quiet --no-deps --no-build-isolation --editable python
}

# Debian 12 has no package of it, so a machine without conda takes its makers' release.
download_grpcurl() {
    local archive=$1/grpcurl.tar.gz version=1.9.3
    local sha256=a926b62a85787ccf73ef8736b3ae554f1242e39d92bb8767a79d6dd23b11d1d5
    [ "$(uname -sm)" = 'Linux x86_64' ] && mkdir -p "$1/bin" &&
        curl --fail --silent --show-error --location --max-time 300 --output "$archive" \
            "https://github.com/fullstorydev/grpcurl/releases/download/v$version/grpcurl_${version}_linux_x86_64.tar.gz" &&
        echo "$sha256  $archive" | sha256sum --check --quiet >&2 &&
        tar --extract --no-same-owner --file "$archive" --directory "$1/bin" grpcurl
}

link_grpcurl() {
    local found conda prefix=$PWD/target/python/grpcurl
    if ! found=$(command -v grpcurl); then
        found=$prefix/bin/grpcurl
        if [ ! -x "$found" ] && conda=$(command -v micromamba || command -v mamba || command -v conda); then
            "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge grpcurl >&2 || true
        fi
        [ -x "$found" ] || download_grpcurl "$prefix" || true
    fi
    if [ -x "$found" ]; then
        ln -sf "$found" "$venv/bin/grpcurl"
    else
        echo "$0: one test needs grpcurl, and fails without it. Put it on PATH, or install micromamba or conda," \
            "or run: go install github.com/fullstorydev/grpcurl/cmd/grpcurl@latest" >&2
    fi
}

# Usage: refresh STEP FILE...      Takes the step unless it was last taken for these files.
refresh() {
    local step=$1 wanted
    shift
    wanted=$(echo "$venv $python" | cat - "$@" | sha256sum)
    if [ ! -x "$venv/bin/python" ] || [ "$(cat "$venv/$step.stamp" 2>/dev/null)" != "$wanted" ]; then
        "$step"
        echo "$wanted" >"$venv/$step.stamp"
    fi
}

refresh make_venv python/requirements-dev.txt scripts/python-env.sh
refresh install_sdk python/pyproject.toml
[ -x "$venv/bin/grpcurl" ] || link_grpcurl
