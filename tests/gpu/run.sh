#!/usr/bin/env bash
# Runs all that needs a GPU in under 10 minutes, the most valuable first, and carries on past
# failures. Everything that it prints, and every result and figure, is kept in the RESULTS folder.
#
#   tests/gpu/run.sh PYTHON RESULTS [PYTEST ARGS]
set -uo pipefail
cd "$(dirname "$0")/../.."
python=$1 results=$2
shift 2
export PYTHONPATH=src:tests${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
mkdir -p "$results"
: >"$results/summary.txt"

# stage NAME END COMMAND...: the command is interrupted END seconds after this script began, so
# one that hangs leaves time for the rest.
stage() {
  local name=$1 seconds=$(($2 - SECONDS)) began=$SECONDS
  shift 2
  timeout --signal INT --kill-after 5 $((seconds > 0 ? seconds : 1)) "$@" 2>&1 | tee "$results/$name.log"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="FAILED to finish" ;;
    *) outcome=FAILED ;;
  esac
  echo "$name: $outcome in $((SECONDS - began)) s" >>"$results/summary.txt"
}

tests() {
  local name=$1 end=$2
  shift 2
  stage "$name" "$end" "$python" -m pytest -q --tb=short --durations 8 \
    --junitxml "$results/$name.xml" "$@"
}

stage compile 150 "$python" -c 'from support.build import load_kernels; load_kernels()'
stage build 160 "$python" -m flexreduce doctor
tests core 270 tests/gpu/test_{kernels,stream_order,exactness}.py -k 'not gloo' "$@"
stage benchmark 360 "$python" -m benchmarks.gpu "$results/benchmark.json"
tests features 435 tests/gpu/test_{faults,features}.py -k 'not gloo' "$@"
tests gloo 470 tests/gpu -k gloo "$@"
tests sharded 540 tests/gpu/test_sharded.py "$@"  # They skip before torch 2.13.
tests diagnosis 580 tests/gpu/test_diagnosis.py "$@"

grep '^CUDA' "$results/build.log" >>"$results/summary.txt"  # With no devices, all was simulated.
cat "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
