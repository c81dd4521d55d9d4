#!/usr/bin/env bash
# Runs all that needs a GPU in under 10 minutes, the most valuable first, and carries on past
# failures. Everything that it prints, and every result and figure, is kept in the RESULTS folder.
#
#   tests/gpu/run.sh PYTHON RESULTS [PYTEST ARGS]
#
# Under tests/emulator/run it measures no speed, and each stage has three times as long.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=$1 results=$2
shift 2
export PYTHONPATH=src:tests${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
is_emulated() { [ -n "${EMULATOR_KERNELS:-}" ]; }
slowdown=$(is_emulated && echo 3 || echo 1)
mkdir -p "$results"
: >"$results/summary.txt"

# stage NAME END COMMAND...: the command is interrupted END seconds after this script began, so
# one that hangs leaves time for the rest.
stage() {
  local name=$1 seconds=$(($2 * slowdown - SECONDS)) began=$SECONDS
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
  stage "$name" "$end" "$python" -m pytest -q --tb=short --durations 8 -m "not soak" \
    --junitxml "$results/$name.xml" "$@"
}

stage compile 110 "$python" -c 'from support.build import load_kernels; load_kernels()'
stage build 150 "$python" -m flexreduce doctor
tests core 250 tests/gpu/test_{kernels,stream_order,exactness}.py -k 'not gloo' "$@"
is_emulated || stage benchmark 330 "$python" -m benchmarks.gpu "$results/benchmark.json"
tests features 400 tests/gpu/test_{faults,features,habits}.py tests/streams -k 'not gloo' "$@"
tests gloo 430 tests/gpu -k gloo "$@"
tests sharded 480 tests/gpu/test_{sharded,trainer}.py "$@"  # They skip before torch 2.13.
tests lost-ranks 570 tests/gpu/test_lost_ranks.py "$@"
tests diagnosis 590 tests/gpu/test_diagnosis.py "$@"

grep '^CUDA' "$results/build.log" >>"$results/summary.txt"
cat "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
