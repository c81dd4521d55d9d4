#!/usr/bin/env bash
# Runs a program under torchrun on two simulated hosts: network namespaces, each with its own
# /dev/shm, joined by a shaped veth pair. Needs root and iproute2.
#
#   benchmarks/two_hosts.sh PYTHON [TORCHRUN OPTIONS] SCRIPT-OR-"-m MODULE" [ARGS]
#
# RATE is the link's speed (1gbit; "none" leaves it unshaped), and RANKS_PER_HOST defaults to 1.
# On both hosts the link is called link0.
set -euo pipefail
python=${1:?usage: two_hosts.sh PYTHON SCRIPT [ARGS]}
shift
source "$(dirname "$0")/make_hosts.sh"

launchers=()
for node in 0 1; do
  # `ip netns exec` gives the command a mount namespace of its own.
  GLOO_SOCKET_IFNAME=link0 OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} \
    ip netns exec "${hosts[node]}" sh -c 'mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh \
    "$python" -m torch.distributed.run --nnodes 2 --nproc-per-node "${RANKS_PER_HOST:-1}" \
    --node-rank "$node" --master-addr 10.77.0.1 --master-port 29500 \
    --local-addr "10.77.0.$((node + 1))" --rdzv-conf "is_host=$((1 - node))" "$@" &
  launchers+=($!)
done
status=0
for launcher in "${launchers[@]}"; do wait "$launcher" || status=$?; done
exit "$status"
