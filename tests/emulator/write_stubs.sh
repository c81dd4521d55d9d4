#!/usr/bin/env bash
# Prints C++ with a stub for each call of CUDA or NCCL that torch can make and the objects lack.
#
#   write_stubs.sh TORCH_FOLDER OBJECT...
set -euo pipefail
torch=$1
shift
defined=$(nm --defined-only --format=just-symbols "$@" | sort -u)
called=$(nm -Du "$torch"/lib/lib{torch_cuda,c10_cuda,torch_python}.so |
  sed -nE 's/.* U ((cuda|nccl)[A-Z]\w*).*/\1/p' | sort -u)

echo '#include "device/reports.h"'
# The real libraries give error texts and the version without a card.
for name in $(comm -23 <(echo "$called") <(echo "$defined") | grep -vE 'GetError|ncclGetVersion'); do
  if grep -qx "${name%Config}" <<<"$defined"; then
    # Such a call of NCCL's takes one more argument than its namesake, which is ignored.
    echo "asm(\".text; .globl $name; .type $name, @function; $name: jmp ${name%Config}@PLT\");"
  else
    # 3 is a failure to initialise in CUDA, and an internal error in NCCL.
    echo "extern \"C\" int $name() { emulator::fault(\"not emulated: $name\"); return 3; }"
  fi
done

# The real CUPTI crashes without a driver. Told that it did not start, torch profiles only the host.
for name in $(nm -Du "$torch"/lib/libtorch_cpu.so | sed -nE 's/.* U (cupti[A-Z]\w*).*/\1/p' |
  grep -v GetResultString); do
  echo "extern \"C\" int $name() { return 15; }"
done
