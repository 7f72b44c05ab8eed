#!/usr/bin/env bash
# Makes or refreshes target/python/harbor/venv: Harbor and the SDK, editable. Harbor needs Python 3.12 or later.
# Usage: scripts/python-harbor.sh
set -euo pipefail
cd "$(dirname "$0")/.."

home=$PWD/target/python/harbor
venv=$home/venv
mkdir -p "$home"
exec 9>"$home/lock"
flock 9

wanted=$(echo "$venv" | cat - python/requirements-harbor.txt python/pyproject.toml scripts/python-harbor.sh | sha256sum)
if [ -x "$venv/bin/python" ] && [ "$(cat "$venv/stamp" 2>/dev/null)" = "$wanted" ]; then
    exit 0
fi

# Debian 12 has only 3.11. A machine with no conda either takes the build that uv fetches.
find_python() {
    local python conda
    for python in "${PYTHON:-python3}" python3.12 python3.13 "$home/conda/bin/python"; do
        if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create --quiet --yes --prefix "$home/conda" --override-channels --channel conda-forge python=3.12 >&2 &&
            echo "$home/conda/bin/python"
    else
        export UV_PYTHON_INSTALL_DIR=$home/pythons
        python3 -m venv --clear "$home/uv" && "$home/uv/bin/pip" install --quiet uv==0.13.15 >&2 &&
            "$home/uv/bin/uv" python install --no-bin 3.12 >&2 && "$home/uv/bin/uv" python find --managed-python 3.12
    fi
}

if ! python=$(find_python); then
    echo "$0: Harbor needs Python 3.12 or later, and none could be installed; set PYTHON to one" >&2
    exit 1
fi
echo "Making $venv" >&2
"$python" -m venv --clear "$venv"
"$venv/bin/pip" install --quiet --no-deps --no-compile --requirement python/requirements-harbor.txt
"$venv/bin/pip" install --quiet --no-deps --no-build-isolation --editable python
echo "$wanted" >"$venv/stamp"
