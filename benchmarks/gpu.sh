#!/usr/bin/env bash
# Runs the GPU tests and then the benchmark, unattended, and stops within eight minutes.
#
#     benchmarks/gpu.sh OUT [SOURCE IMAGES]
#
# It installs nothing. Beyond torch, torchvision, onnx, onnxscript, cuda-bindings, click, tqdm and
# pytest, it uses what is there, and skips the rest by name. Logs and results go to OUT.
# TIME_FACTOR=N gives each step N times as long.
set -u
cd "$(dirname "$0")/.."
out=${1:?usage: benchmarks/gpu.sh OUT [SOURCE IMAGES]}
source=${2:-demo}
images=${3:-$out/photos}
status=0

step() {
  local name=$1 seconds=$(($2 * ${TIME_FACTOR:-1}))
  shift 2
  timeout --kill-after 5 "$seconds" python3 -m "$@" 2>&1 | tee "$out/$name.log"
  [ "${PIPESTATUS[0]}" = 0 ] || { echo "$name failed or ran out of time."; status=1; }
}

mkdir -p "$out"
step info 10 frcnn info
step photos 5 frcnn.datasets.scenes "$out/photos"
step tests 170 pytest -m gpu tests/gpu -q --tb=short
step stages 40 frcnn benchmark "$source" "$images" --precision fp16 --max-batch 8 --seconds 1 --json
step peers 225 benchmarks.compare "$source" "$images" --name "${source##*:}" --shape 4:3 \
  --start-seconds $((150 * ${TIME_FACTOR:-1})) --results "$out"
exit $status
