"""Names a stalled rank when its peers wait outside flexreduce, as in a framework's own collective.

On a GPU such a peer is blocked wherever it next reads a tensor, and no code of ours runs there. So
a thread watches this rank's *position*, which counts the exchanges and collectives that all ranks
share. While that stands still, the rank signs a roll call with it. A rank with a smaller position
than its peers is the one that they need. The thread never touches a device.
"""

import logging
import time
import weakref

import torch
import torch.distributed as dist

from flexreduce._build import load
from flexreduce._connect import Connection
from flexreduce._roll_call import (
    POLLS_PER_STALL,
    POLLS_TO_ANSWER,
    Attendance,
    Missing,
    StoreThread,
    group_timeout,
    name_ranks,
)

_LOG = logging.getLogger("flexreduce")
_WATCHES: weakref.WeakKeyDictionary[Connection, "_StallWatch"] = weakref.WeakKeyDictionary()


class _StallWatch(StoreThread):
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
        self._polls_left = 0  # Until it stops signing.
        self._needs_no_report = False  # At this position.

    def _keep_polling(self) -> None:
        while not self._dismissed.wait(self._poll_seconds) and self._poll():
            pass
        self._attendance = None  # It would keep the store's port open.

    def _poll(self) -> bool:
        """Returns whether there is still a group to watch."""
        group, connection = self._group(), self._connection()
        if not connection or group not in dist.distributed_c10d._world.pg_map:
            return False
        assert group is not None
        if (position := connection.core.position()) != self._position:
            self._position, self._moved_at = position, time.monotonic()
            self._needs_no_report = False
        seconds = time.monotonic() - self._moved_at
        # Past the timeout no peer is waiting any more, so an idle process leaves the store alone.
        if POLLS_TO_ANSWER * self._poll_seconds <= seconds < self._timeout + self.stall_seconds:
            # It goes on signing for a while after it has moved, or it would seem to have stopped.
            self._polls_left = 2 * POLLS_TO_ANSWER
        if self._polls_left:
            missing = self._sign(group, connection)
            # Once all ranks have come this far, one that then exits is keeping nobody waiting.
            self._needs_no_report |= missing.position >= self._position
            # A rank that waits in flexreduce has a roll call of its own.
            is_reported = connection.still_waiting_at > self._moved_at
            if seconds >= POLLS_PER_STALL * self._poll_seconds and not is_reported:
                self._log_once(missing, connection.ranks, group.rank(), seconds)
        return True

    def _sign(self, group: dist.ProcessGroup, connection: Connection) -> Missing:
        if self._attendance is None:
            store = dist.distributed_c10d._get_process_group_store(group)
            key = f"flexreduce/{connection.name}/positions"
            self._attendance = Attendance(store, key, group.rank(), group.size())
        attendance = self._attendance
        attendance.poll(self._position)
        self._polls_left -= 1
        if not self._polls_left:
            attendance.leave()
            self._attendance = None
        return attendance.missing

    def _log_once(self, missing: Missing, ranks: list[int], me: int, seconds: float) -> None:
        # Most ranks are silent, too, when they have finished and this one is saving the model.
        is_waiting = (
            missing.position or load().StepTimer.is_blocked() or 2 * missing.count < len(ranks)
        )
        if self._needs_no_report or not missing.count or not is_waiting or me in missing.first:
            return
        self._needs_no_report = True
        cause = "stopped, cut off or gone"
        if missing.position:
            cause = "stuck or slow, as in loading data, or may have skipped that collective"
        _LOG.warning(
            "flexreduce: rank %d has waited %.0f s in a collective of the script or its framework, "
            "which %s not reached. It may be %s",
            ranks[me],
            seconds,
            name_ranks([ranks[at] for at in missing.first], missing.count),
            cause,
        )


def watch(
    group: dist.ProcessGroup, home: torch.device, connection: Connection, stall_seconds: float
) -> None:
    """A group has one watch, which keeps the shortest `stall_seconds` of its wrappers."""
    earlier = _WATCHES.get(connection)
    if group.size() == 1 or (earlier and earlier.stall_seconds <= stall_seconds):
        return
    if earlier:
        earlier.dismiss()
    timeout = group_timeout(group, home)
    _WATCHES[connection] = _StallWatch(group, connection, stall_seconds, timeout)
    _WATCHES[connection].start()
