"""Aborts a rank's collectives on a device when they can no longer complete.

With NCCL the host does not wait for a collective. It blocks later, wherever it next needs the
device, and no code of ours runs there. torch's watchdog would end the process at the timeout, and
name no rank. So a thread aborts the groups first. The host then goes on, and its round or pass
raises `RankLostError`. csrc/host/collectives_in_flight.h says why it does so at no other time.
"""

import ctypes
import logging
import math
import time
import weakref

import torch
import torch.distributed as dist

from flexreduce._ranks.connection import Connection
from flexreduce._ranks.roll_call import BackgroundThread, RollCall, group_timeout
from flexreduce._torch import groups

_LOG = logging.getLogger("flexreduce")
_POLL_SECONDS = 0.25
# A peer that has its result may leave while this rank is still receiving.
_GRACE_SECONDS = 3
# The abort comes this long before the timeout, or a fifth of the timeout if that is less.
_SECONDS_BEFORE_WATCHDOG = 10
_RELAXED_CAPTURE_MODE = 2
_MISORDERED = (
    "the ranks seem to be deadlocked in round {}. Backward had a send, a receive or a collective "
    "on a smaller group in a new order, and ranks may have launched different gradient buckets "
    "before it. Let that communication happen from the first step on, which makes FlexDDP keep its "
    "buckets out of the way, or move it out of backward"
)
_WATCHES: weakref.WeakKeyDictionary[Connection, "_AbortWatch"] = weakref.WeakKeyDictionary()


class _AbortWatch(BackgroundThread):
    """It holds the group only while a collective is late, and ends when that is destroyed."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        comm_device: torch.device,
        connection: Connection,
        stall_seconds: float,
    ) -> None:
        super().__init__("flexreduce-abort-watch")
        self.stall_seconds, self._comm_device = stall_seconds, comm_device
        self._group, self._connection = weakref.ref(group), weakref.ref(connection)
        self._link_closed_at = math.inf
        self._roll_call: RollCall | None = None

    def _keep_polling(self) -> None:
        # A query would otherwise start CUDA on the first card, or spoil another thread's capture.
        torch.accelerator.set_device_index(self._comm_device.index)
        if self._comm_device.type == "cuda" and torch.version.cuda:
            mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)
        while not self._dismissed.wait(_POLL_SECONDS) and self._poll():
            pass
        self._roll_call = None

    def _poll(self) -> bool:
        """Returns whether there is still something to watch."""
        group, connection = self._group(), self._connection()
        if not connection or group is None or not groups.is_registered(group):
            return False
        reason = self._lost_neighbour(connection) or self._late_collective(group, connection)
        if not reason or not connection.core.in_flight.abort_if_tracking(reason):
            return True
        # The garbage that the collectives leave may end the process before the step has raised.
        _LOG.error("flexreduce: rank %d has aborted its collectives: %s", dist.get_rank(), reason)
        return False

    def _lost_neighbour(self, connection: Connection) -> str | None:
        if connection.core.has_closed_link():
            self._link_closed_at = min(self._link_closed_at, time.monotonic())
        if time.monotonic() - self._link_closed_at < _GRACE_SECONDS:
            return None
        return "another rank has ended or given up"

    def _late_collective(self, group: dist.ProcessGroup, connection: Connection) -> str | None:
        oldest = connection.core.in_flight.oldest_incomplete()
        if oldest is None or oldest.seconds_since_launch < _POLL_SECONDS:
            self._roll_call = None
            return None
        failure: str | None = connection.core.find_failure_before_model_collective()
        if failure:
            return failure
        if self._roll_call is None:
            self._roll_call = RollCall(group, self._comm_device, connection, self.stall_seconds)
        timeout = group_timeout(oldest.group, self._comm_device)
        self._roll_call.still_waiting(oldest.round, oldest.seconds_since_progress, -1, timeout)
        # Up to torch 2.14 the watchdog counts from the launch, however far behind the device is.
        is_late = oldest.seconds_since_launch >= timeout - min(
            _SECONDS_BEFORE_WATCHDOG, timeout / 5
        )
        is_stalled = oldest.seconds_since_progress >= min(self.stall_seconds, timeout / 2)
        # A rank outside the group may only be slow, and the roll call does not reach it.
        can_tell_early = is_stalled and group.size() == dist.get_world_size()
        is_suspect = oldest.may_be_misordered and self._roll_call.are_all_waiting()
        if is_suspect and (is_late or can_tell_early):
            return _MISORDERED.format(oldest.round)
        if not is_late:
            return None
        return (
            f"rank {dist.get_rank()} has waited {oldest.seconds_since_launch:.0f} s, nearly the "
            f"process group's timeout: {self._roll_call.describe_absent_ranks(oldest.round)}"
        )


def watch(
    group: dist.ProcessGroup,
    comm_device: torch.device,
    connection: Connection,
    stall_seconds: float,
) -> None:
    """A connection has one watch, which keeps the shortest `stall_seconds` of its users."""
    if group.size() == 1 or comm_device.type == "cpu":
        return
    if earlier := _WATCHES.get(connection):
        earlier.stall_seconds = min(earlier.stall_seconds, stall_seconds)
        return
    _WATCHES[connection] = _AbortWatch(group, comm_device, connection, stall_seconds)
    _WATCHES[connection].start()
