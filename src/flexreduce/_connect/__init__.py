"""Gives a reducer its host channel and, for CPU ranks on one host, its shared memory.

This never calls ``new_group``, which would hang on a subgroup. Every rank of the group runs it at
the same point, and all of them reach the same decisions.
"""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from flexreduce._connect import shared_memory, sockets
from flexreduce._connect.peers import Peers

if TYPE_CHECKING:
    from flexreduce._C import Reducer


def _network_identity() -> str:
    """Equal for processes that share a kernel and its loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return os.urandom(16).hex()


def connect(
    core: "Reducer", group: dist.ProcessGroup, home: torch.device, shareable_bytes: int | None
) -> str:
    """`shareable_bytes` is the buckets' size, or None to use no shared memory.

    Returns a name for this connection that is the same on every rank.
    """
    peers = Peers(group, home)
    if peers.size == 1:
        core.connect_sockets([], [])
        return ""
    place = None if shareable_bytes is None else shared_memory.identity()
    secrets, networks, places = zip(
        *peers.gather([os.urandom(16).hex(), _network_identity(), place]), strict=True
    )
    secret, is_one_host = secrets[0], len(set(networks)) == 1
    if is_one_host:
        core.note_one_host()

    links = sockets.open_links(peers, secret.encode(), is_one_host)
    if isinstance(links, str):
        core.connect_through_group()
        if peers.rank == 0:
            warnings.warn(
                f"flexreduce could not connect the ranks' hosts ({links}). Training goes on with "
                "exact gradients, but slower, since its small messages now use the process group. "
                "Set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface on which the hosts "
                "reach each other.",
                RuntimeWarning,
                stacklevel=2,
            )
    else:
        core.connect_sockets(*links)
        # Only a socket tells of a dead peer, so shared memory is not used without one.
        if is_one_host and place is not None and len(set(places)) == 1:
            assert shareable_bytes is not None
            shared_memory.share(core, peers, shareable_bytes)
    return str(secrets[-1])
