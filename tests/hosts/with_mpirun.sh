#!/usr/bin/env bash
# Runs a command on the first of two simulated hosts, in the current folder. Its mpirun finds both
# in the file `hosts`, and reaches the second through a stand-in for ssh.
set -euo pipefail
RATE=none source "$(dirname "$0")/../../benchmarks/make_hosts.sh"

printf '10.77.0.%d slots=2\n' 1 2 >hosts
cat >log_in <<SCRIPT
#!/bin/bash
node=\$((\${1##*.} - 1))
shift
exec ip netns exec "${hosts[0]%0}\$node" unshare --uts \\
  sh -c "hostname node\$node && mount -t tmpfs tmpfs /dev/shm && \$*"
SCRIPT
chmod +x log_in

# Namespaces need root, which mpirun refuses by default.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
OMPI_MCA_plm_rsh_agent=$PWD/log_in GLOO_SOCKET_IFNAME=link0 ./log_in 10.77.0.1 "$@"
