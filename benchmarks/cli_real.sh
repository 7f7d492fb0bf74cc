#!/bin/bash
# The command line on a real GPU, which it only reads. Needs nvcc and torch, and about 35 s.
# Run it from the checkout. PYTHON picks the interpreter, and saved files go to OUT.
set -u
python=${PYTHON:-python3}
out=${OUT:-$(mktemp -d)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
failed=0

gpuenergy() {
    echo
    echo "\$ gpuenergy $*"
    "$python" -m gpuenergy_magic "$@" 2>&1 || failed=1
}

program=$(mktemp -d)/phases
trap 'rm -r "${program%/*}"' EXIT
nvcc -O2 -arch=native -o "$program" benchmarks/cli_phases.cu &
gpuenergy devices
gpuenergy limit
wait $! || failed=1
gpuenergy run --wait-idle --idle-timeout 6 --save "$out/cuda.json" -- "$program"
gpuenergy run --save "$out/torch.json" --save "$out/torch.html" -- "$python" benchmarks/cli_train.py
exit $failed
