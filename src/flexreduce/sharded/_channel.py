"""The host channel between all ranks that hold a part of a sharded model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from flexreduce._build import load
from flexreduce._ranks import abort_watch
from flexreduce._ranks.connection import Connection
from flexreduce._ranks.roll_call import RollCall, group_timeout
from flexreduce._replicated.options import Options
from flexreduce._torch.engine import is_capturing
from flexreduce._torch.groups import is_registered
from flexreduce.errors import RankLostError

if TYPE_CHECKING:
    from flexreduce._C import ChannelClient


def ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


@dataclass
class Waiting:
    """What a stall report needs to know about the current wait."""

    round: int = 1  # Counts the backwards that reduce.
    # That of the collective which this rank is about to issue.
    group: dist.ProcessGroup | None = None
    call: str | None = None  # As for a RollCall.


class _Reporter:
    def __init__(self, roll_call: RollCall, comm_device: torch.device, waiting: Waiting) -> None:
        self._roll_call, self._comm_device, self._waiting = roll_call, comm_device, waiting

    def still_waiting(self, seconds: float, peer: int) -> str | None:
        # The user may have made a group with a long timeout for the sake of this very wait.
        group, self._roll_call.call = self._waiting.group, self._waiting.call
        least_timeout = 0 if group is None else group_timeout(group, self._comm_device)
        return self._roll_call.still_waiting(self._waiting.round, seconds, peer, least_timeout)

    def describe_absent_ranks(self) -> str:
        return self._roll_call.describe_absent_ranks(self._waiting.round)


class MeshChannel:
    """Its constructor is a collective.

    A mesh may have no group of all its ranks, and making one would need the ranks outside it. Then
    a message goes along one dimension after the other, which takes it to every rank as well.
    """

    def __init__(self, mesh: DeviceMesh, comm_device: torch.device) -> None:
        self.ranks, self.comm_device = ranks_of(mesh), comm_device
        self.waiting = Waiting()
        self.breakdown: str | None = None
        groups = mesh.get_all_groups()
        if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
            groups = [cast(dist.ProcessGroup, dist.group.WORLD)]
        self._groups = groups
        # torch's fake backend lets one process pose as a whole job, so it has no peers to ask.
        real = [group for group in groups if dist.get_backend(group) != "fake"]
        self._clients = {group: self._connect(group, watches_device=True) for group in real}
        self._subgroups: dict[frozenset[int], list[ChannelClient]] = {
            self.ranks: list(self._clients.values())
        }
        self._is_tracking = False

    def _connect(self, group: dist.ProcessGroup, watches_device: bool) -> "ChannelClient":
        comm_device = self.comm_device
        # A FlexDDP leaves exchanges running during backward, so its connection cannot be shared.
        connection = Connection(group)
        connection.open(group, comm_device)
        stall_seconds = Options().with_defaults().stall_seconds
        assert stall_seconds is not None
        if watches_device:
            abort_watch.watch(group, comm_device, connection, stall_seconds)
        reporter = _Reporter(
            RollCall(group, comm_device, connection, stall_seconds), comm_device, self.waiting
        )
        client: ChannelClient = load().ChannelClient(connection.core, group, comm_device, reporter)
        return client

    def connect_subgroup(self, members: frozenset[int], group: dist.ProcessGroup) -> None:
        """A collective on that group, the first time. The mesh's own watch sees its collectives."""
        if members not in self._subgroups:
            has_peers = bool(self._clients)
            self._subgroups[members] = (
                [self._connect(group, watches_device=False)] if has_peers else []
            )

    @property
    def has_destroyed_group(self) -> bool:
        return not all(map(is_registered, self._groups))

    def client_for(self, group: dist.ProcessGroup) -> "ChannelClient | None":
        """The client that can best tell which rank a collective on this group is waiting for."""
        return self._clients.get(group) or next(iter(self._clients.values()), None)

    def begin_tracking(self) -> None:
        """From now on a lost rank makes another thread abort the collectives on the device."""
        if not self._is_tracking and self.breakdown is None and not is_capturing(self.comm_device):
            self._is_tracking = True
            for client in self._clients.values():
                client.begin_tracking(self.waiting.round)

    def end_tracking(self) -> None:
        """Raises if they were aborted, since they have then left garbage."""
        if self._is_tracking:
            self._is_tracking = False
            for client in self._clients.values():
                client.end_tracking()
            self.check_not_aborted()

    def check_not_aborted(self) -> None:
        """An aborted group raises an error of the backend's, so call this before passing one on."""
        try:
            for client in self._clients.values() if self.breakdown is None else ():
                client.check_not_aborted()
        except RankLostError as error:
            self.break_down(error)
            raise

    def exchange(self, line: str, members: frozenset[int] | None = None) -> Sequence[str]:
        """The distinct lines of all ranks, or of a connected subgroup, in one order on each."""
        if self.breakdown is not None:
            raise RankLostError(f"this sharded model cannot go on, since {self.breakdown}")
        lines = line + "\n"
        try:
            for client in self._subgroups[members or self.ranks]:
                lines = client.exchange_lines(lines)
        except BaseException as error:
            self.break_down(error)
            raise
        return lines.splitlines()

    def break_down(self, error: BaseException) -> None:
        """Tells the peers that this rank is out of step with them for good."""
        if self.breakdown is not None:
            return
        self.breakdown = str(error)
        if not isinstance(error, RankLostError):
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self.breakdown = f"rank {dist.get_rank()} stopped while synchronising: {cause}"
        for client in (each for clients in self._subgroups.values() for each in clients):
            client.give_up(self.breakdown)
        self.end_tracking()

    def give_up(self, reason: str) -> NoReturn:
        error = RankLostError(reason)
        self.break_down(error)
        raise error
