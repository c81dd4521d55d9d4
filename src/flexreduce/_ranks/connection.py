"""Gives a process group its host channel and, for CPU ranks on one host, a wrapper shared memory.

This never calls ``new_group``, which would hang on a subgroup. Every rank of the group runs it at
the same point, and all of them reach the same decisions.
"""

import itertools
import math
import os
import warnings
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from flexreduce._build import load
from flexreduce._ranks import interconnect, shared_memory, sockets
from flexreduce._ranks.peers import Peers, global_ranks

if TYPE_CHECKING:
    from flexreduce._C import Wrapper


def _network_identity() -> str:
    """Equal for processes that share a kernel and its loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return os.urandom(16).hex()


class Connection:
    """What the wrappers of one process group share.

    It lasts as long as the group. Ranks drop their wrappers at different times, so if it ended with
    the last of those, they could not tell whether the next one has to connect anew.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = global_ranks(group)
        self.core = load().Connection(group.rank(), self.ranks)
        self.name: str | None = None  # Once it is open. It is the same on every rank.
        self.constructor_calls = itertools.count(1)  # Numbers the calls of FlexDDP's constructor.
        self.unconnected: weakref.WeakSet[Any] = weakref.WeakSet()  # Reducers.
        self.still_waiting_at = 0.0  # When a long wait of flexreduce's own was last seen.
        self.stall_logged_at = -math.inf
        self._is_one_host = False
        self._has_sockets = False

    def open(self, group: dist.ProcessGroup, comm_device: torch.device) -> None:
        """A collective, the first time."""
        if self.name is not None:
            return
        peers = Peers(group, comm_device)
        if peers.size == 1:
            self.core.connect_sockets([], [])
            self.name = ""
            return
        secrets, networks = zip(
            *peers.gather([os.urandom(16).hex(), _network_identity()]), strict=True
        )
        self._is_one_host = len(set(networks)) == 1
        links = sockets.open_links(peers, secrets[0].encode(), self._is_one_host)
        self.name = secrets[-1]
        if not isinstance(links, str):
            self.core.connect_sockets(*links)
            self._has_sockets = True
            return
        self.core.connect_through_group(group, comm_device)
        if peers.rank == 0:
            warnings.warn(
                f"flexreduce could not connect the ranks' hosts ({links}). Training goes on with "
                "exact gradients, but slower, since its small messages now use the process group. "
                "Set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface on which the hosts "
                "reach each other.",
                RuntimeWarning,
                stacklevel=2,
            )

    def choose_transport(self, core: "Wrapper", peers: Peers, shareable_bytes: int | None) -> None:
        """A collective. `shareable_bytes` is the buckets' size, or None to use no shared memory."""
        if not self._is_one_host:
            return
        core.set_interconnect(interconnect.find_on_one_host(peers))
        if not self._has_sockets:  # Only a socket tells shared memory of a dead peer.
            return
        place = None if shareable_bytes is None else shared_memory.identity()
        if len(set(peers.gather(place))) == 1 and place is not None:
            assert shareable_bytes is not None
            shared_memory.share(core, peers, shareable_bytes)


_CONNECTIONS: weakref.WeakKeyDictionary[dist.ProcessGroup, Connection] = weakref.WeakKeyDictionary()


def connection_of(group: dist.ProcessGroup) -> Connection:
    if group not in _CONNECTIONS:
        _CONNECTIONS[group] = Connection(group)
    return _CONNECTIONS[group]
