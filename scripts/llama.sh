#!/usr/bin/env bash
# Serves a very small instruction model with llama.cpp.
# The first use installs llama.cpp from conda-forge, and downloads the model from Hugging Face.
# Usage: scripts/llama.sh [LLAMA_SERVER_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

work=$PWD/target/llama
model=HuggingFaceTB/SmolLM2-135M-Instruct
if [ ! -x "$work/conda/bin/llama-server" ]; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "$0: install micromamba" >&2
        exit 1
    fi
    scripts/online.sh "$conda" create --quiet --yes --prefix "$work/conda" --override-channels --channel conda-forge 'llama.cpp=*=cpu*' >&2
fi
if [ ! -f "$work/model.gguf" ]; then
    python3 -m venv "$work/venv"
    scripts/online.sh "$work/venv/bin/pip" install --quiet gguf >&2
    for file in config.json tokenizer.json model.safetensors; do
        scripts/online.sh curl --fail --silent --show-error --location --max-time 1800 --create-dirs --output "$work/model/$file" \
            "${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/$file"
    done
    "$work/venv/bin/python" tests/llama/convert.py "$work/model" "$work/draft.gguf"
    mv "$work/draft.gguf" "$work/model.gguf"
fi
exec "$work/conda/bin/llama-server" --model "$work/model.gguf" --jinja --chat-template-file tests/llama/chat.jinja "$@"
