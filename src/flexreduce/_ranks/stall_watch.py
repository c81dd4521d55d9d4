"""Names a stalled rank when its peers wait outside flexreduce, as in a framework's own collective.

On a GPU such a peer is blocked wherever it next reads a tensor, and no code of ours runs there. So
a thread watches this rank's *position*, which counts the exchanges and collectives that all ranks
share. While that stands still, the rank signs a roll call with it. A rank with a smaller position
than its peers is the one that they need. The thread never touches a device.
"""

import logging
import os
import socket
import time
import weakref

import torch
import torch.distributed as dist

from flexreduce._build import load
from flexreduce._ranks.connection import Connection
from flexreduce._ranks.roll_call import (
    POLLS_PER_STALL,
    POLLS_TO_ANSWER,
    Attendance,
    BackgroundThread,
    Missing,
    group_timeout,
    name_ranks,
)
from flexreduce._torch import groups

_LOG = logging.getLogger("flexreduce")
# As late as still gives an answer by `stall_seconds`, so that a long step costs the store nothing.
_POLLS_BEFORE_CALLING = POLLS_PER_STALL - POLLS_TO_ANSWER - 1
_WATCHES: weakref.WeakKeyDictionary[Connection, "_StallWatch"] = weakref.WeakKeyDictionary()


def _is_served(store: dist.Store) -> bool:
    """Rank 0 may serve the store, and may have finished. torch would then print a stack trace."""
    server = groups.tcp_store_under(store)
    if server is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return True
    try:
        socket.create_connection((server.host, server.port), timeout=5).close()
    except OSError:
        return False
    return True


class _StallWatch(BackgroundThread):
    """It holds the group only during a poll, and ends when that has been destroyed."""

    def __init__(
        self, group: dist.ProcessGroup, connection: Connection, stall_seconds: float, timeout: float
    ) -> None:
        super().__init__("flexreduce-stall-watch")
        self.stall_seconds, self._timeout = stall_seconds, timeout
        self._group, self._connection = weakref.ref(group), weakref.ref(connection)
        self._poll_seconds = min(stall_seconds, timeout) / POLLS_PER_STALL
        self._position, self._moved_at = connection.core.position(), time.monotonic()
        self._attendance: Attendance | None = None
        self._has_logged = False  # At this position.

    def _keep_polling(self) -> None:
        while not self._dismissed.wait(self._poll_seconds) and self._poll():
            pass
        self._attendance = None  # It would keep the store's port open.

    def _poll(self) -> bool:
        """Returns whether there is still a group to watch."""
        group, connection = self._group(), self._connection()
        if not connection or group is None or not groups.is_registered(group):
            return False
        if (position := connection.core.position()) != self._position:
            self._position, self._moved_at = position, time.monotonic()
            self._has_logged = False
        seconds = time.monotonic() - self._moved_at
        # Past the timeout no peer is waiting any more, so an idle process leaves the store alone.
        latest = self._timeout + self.stall_seconds
        is_idle = POLLS_TO_ANSWER * self._poll_seconds <= seconds < latest
        if not is_idle and not self._attendance:
            return True
        store = groups.store_of(group)
        if not _is_served(store):
            self._attendance = None
            return True
        key = f"flexreduce/{connection.name}/positions"
        attendance = self._attendance or Attendance(store, key, group.rank(), group.size())
        # A rank with no collective of the user's since its last round can only be waited for.
        calls = self._position[1] > 0 and seconds >= _POLLS_BEFORE_CALLING * self._poll_seconds
        if not is_idle or not (calls or attendance.is_being_called()):
            if self._attendance:
                attendance.leave()
            self._attendance = None
            return True
        self._attendance = attendance
        attendance.poll(self._position)
        # A rank that waits in flexreduce has a roll call of its own.
        is_reported = self._has_logged or connection.still_waiting_at > self._moved_at
        if seconds >= POLLS_PER_STALL * self._poll_seconds and not is_reported:
            self._log_if_held_up(attendance.missing, connection.ranks, group.rank(), seconds)
        return True

    def _log_if_held_up(self, missing: Missing, ranks: list[int], me: int, seconds: float) -> None:
        if missing.position:
            is_held_up = missing.position < self._position
            cause = "stuck or slow, as in loading data, or may have skipped that collective"
        else:
            # A rank that has finished does not sign either, so this one must be seen to be waiting.
            is_held_up = load().StepTimer.is_blocked() and me not in missing.first
            cause = "stopped, cut off or gone"
        if missing.count and is_held_up:
            self._has_logged = True
            _LOG.warning(
                "flexreduce: %.0f s ago rank %d issued a collective of the script or its "
                "framework, which %s not reached. It may be %s",
                seconds,
                ranks[me],
                name_ranks([ranks[at] for at in missing.first], missing.count),
                cause,
            )


def watch(
    group: dist.ProcessGroup,
    comm_device: torch.device,
    connection: Connection,
    stall_seconds: float,
) -> None:
    """A group has one watch, which keeps the shortest `stall_seconds` of its wrappers."""
    earlier = _WATCHES.get(connection)
    if group.size() == 1 or (earlier and earlier.stall_seconds <= stall_seconds):
        return
    if earlier:
        earlier.dismiss()
    timeout = group_timeout(group, comm_device)
    _WATCHES[connection] = _StallWatch(group, connection, stall_seconds, timeout)
    _WATCHES[connection].start()
