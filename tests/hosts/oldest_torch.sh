#!/bin/bash
# Runs the PyTorch tests on the oldest supported release, which it fetches from conda-forge. Run `make python` first.
# Usage: oldest_torch.sh [PYTEST ARGUMENTS...]. TORCH=2.9 picks another release, and BUILD another build folder.
set -euo pipefail
cd "$(dirname "$0")/../.."
release=${TORCH:-2.6}
build=$(realpath "${BUILD:-build}")
prefix=$build/torch-$release

if [[ ! -e $prefix/installed ]]; then
    "$build/venv/bin/pip" install --quiet --upgrade --target "$build/rattler" "py-rattler>=0.30"
    PYTHONPATH=$build/rattler "$build/venv/bin/python" cmake/fetch.py "$prefix" "python 3.11.*" \
        "pytorch-cpu $release.*" numpy pip pytest tqdm
    "$prefix/bin/python" -m pip install --quiet --root-user-action ignore expecttest hypothesis
    touch "$prefix/installed"
fi

export CONDA_PREFIX=$prefix # where its Inductor looks for headers
export LD_PRELOAD=$prefix/lib/libstdc++.so.6 # An installed package finds it by itself, but not the staged one.
# Some random geometries crash the oneDNN inside older releases, with or without Tenon.
PYTHONPATH=$build/python:tests exec "$prefix/bin/python" -m pytest -p no:cacheprovider tests/hosts/test_torch_*.py \
    -k "not random_convolutions and not random_transposed" "$@"
