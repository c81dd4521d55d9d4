"""Which address the host channel listens on."""

import sys

import pytest

from flexreduce._ranks.address import select_interfaces
from support.launch import can_run, run

NAMES = ["lo", "docker0", "eth0", "eth1", "eth10", "ib0"]


@pytest.mark.parametrize(
    ("choice", "selected"),
    [
        ("eth", "eth0 eth1 eth10"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("absent,ib,eth0,", "eth0 ib0"),
        ("^docker,lo", "eth0 eth1 eth10 ib0"),
        ("^=eth1,lo,docker", "docker0 eth0 eth10 ib0"),
        ("absent", ""),
    ],
)
def test_nccls_syntax(choice, selected):
    assert select_interfaces(choice, NAMES) == selected.split()


HOST = """
set -e
ip link set lo up
at=0
for name in down0 docker0 eth0 ib0; do
  ip link add $name type veth peer name peer$at
  ip address add 10.78.$at.1/24 dev $name
  [ $name = down0 ] || { ip link set $name up; ip link set peer$at up; }
  at=$((at + 1))
done
ip route add default via 10.78.2.2
exec "$@"
"""
PROBE = """
import os, sys, torch.distributed as dist
from flexreduce._ranks.address import own_address
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
del os.environ["GLOO_SOCKET_IFNAME"]
for os.environ["NCCL_SOCKET_IFNAME"] in sys.argv[1:]:
    print("address", own_address(is_one_host=False))
os.environ["GLOO_SOCKET_IFNAME"] = "docker0"
print("address", own_address(is_one_host=False))
"""


@pytest.mark.skipif(
    not can_run("unshare", "--net", "ip", "link", "add", "type", "veth"),
    reason="needs iproute2 and the right to make network namespaces",
)
def test_a_host_with_several_interfaces():
    subnets = {"ib": 3, "^docker,eth": 3, "down,ib0": 3, "absent": 2, "=ib0": 3}
    command = ["unshare", "--net", "sh", "-c", HOST, "sh", sys.executable, "-c", PROBE, *subnets]
    lines = run(*command).splitlines()
    addresses = [line.split()[1] for line in lines if line.startswith("address")]
    assert addresses == [f"10.78.{subnet}.1" for subnet in [*subnets.values(), 1]]
