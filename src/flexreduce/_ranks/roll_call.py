"""Finds out, through the group's store, which ranks a long wait is for.

A rank that has waited a while signs a list on every poll. Every few polls one of the waiting ranks
reads the list, empties it, and posts a short result that names the ranks that did not sign. So
only one rank reads anything that grows with the job, and the store holds two keys, until the wait
ends. `stall_watch.py` uses a second list for waits that are not flexreduce's own.
"""

import atexit
import json
import logging
import threading
import time
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist

from flexreduce._ranks.connection import Connection
from flexreduce._torch import groups

_LOG = logging.getLogger("flexreduce")
_MOST_NAMED = 8
POLLS_PER_STALL = 12
POLLS_TO_ANSWER = 3
_WAITING = (0,)  # All ranks sign with this position, so a result has it only if all have signed.


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> float:
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # A backend need not say.
        return dist.constants.default_pg_timeout.total_seconds()


def name_ranks(named: list[int], count: int) -> str:
    names = ", ".join(f"rank {rank}" for rank in named)
    more = f" and {count - len(named)} more" if count > len(named) else ""
    return f"{names}{more} {'has' if count == 1 else 'have'}"


@dataclass(frozen=True)
class Missing:
    """How many ranks are missing, and the first few of them, by their rank in the group.

    They are those that did not sign. If all did, `position` is the least that any signed with, and
    they are those that have it, unless all do.
    """

    count: int = 0
    first: tuple[int, ...] = ()
    position: tuple[int, ...] = ()


class Attendance:
    """One rank's part in a roll call. Any rank may stop at any point, so none has a lasting role.

    It reads with `compare_set`, which also creates the key. `get` would block on a key that a
    rank whose wait is over has just deleted.
    """

    def __init__(self, store: Any, key: str, rank: int, size: int) -> None:
        self.missing = Missing()
        self._store, self._rank, self._size = store, rank, size
        self._list_key, self._result_key = f"{key}/signatures", f"{key}/result"
        self._result, self._polls_since_result = "", 0

    def is_being_called(self) -> bool:
        return bool(self._store.check([self._result_key]))

    def poll(self, position: tuple[int, ...] = ()) -> None:
        # A FileStore drops an append that equals all that the key holds, so no two are alike.
        signature = ":".join(map(str, (self._rank, self._polls_since_result, *position)))
        self._store.append(self._list_key, f"{signature} ")
        known = self._encode(self.missing)  # It outlasts a key that a leaving rank has deleted.
        result = self._store.compare_set(self._result_key, "", known).decode()
        self._polls_since_result += 1
        if result == self._result and self._polls_since_result >= POLLS_TO_ANSWER:
            claim = self._encode(self.missing)
            result = self._store.compare_set(self._result_key, result, claim).decode()
            if result == claim:
                self._store.set(self._result_key, result := self._encode(self._count()))
        if result != self._result:
            self._result, self._polls_since_result = result, 0
            count, first, least = json.loads(result)[:3]
            self.missing = Missing(count, tuple(first), tuple(least))

    def _encode(self, missing: Missing) -> str:
        """The rank and the time make every result differ from the last, and from a rival's."""
        return json.dumps([*astuple(missing), self._rank, time.monotonic_ns()])

    def _count(self) -> Missing:
        signatures = self._store.compare_set(self._list_key, "", " ").decode().split()
        self._store.set(self._list_key, " ")
        numbers = (tuple(map(int, signature.split(":"))) for signature in signatures)
        positions = {each[0]: each[2:] for each in numbers}  # A rank's latest signature counts.
        missing = [rank for rank in range(self._size) if rank not in positions]
        least: tuple[int, ...] = ()
        if not missing:
            least = min(positions.values())
            if least != max(positions.values()):
                missing = [rank for rank in range(self._size) if positions[rank] == least]
        return Missing(len(missing), tuple(missing[:_MOST_NAMED]), least)

    def leave(self) -> None:
        """Ranks that are still waiting make the keys again, so only the last to leave ends them."""
        self._store.delete_key(self._result_key)
        self._store.delete_key(self._list_key)


class BackgroundThread(threading.Thread):
    """It polls until it is dismissed, at the latest when Python exits."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._dismissed = threading.Event()
        atexit.register(self.dismiss)

    def dismiss(self) -> None:
        """A thread that is inside C++ when Python exits would abort the process."""
        self._dismissed.set()
        self.join(0.5)

    def run(self) -> None:
        with suppress(RuntimeError):  # The store is gone.
            self._keep_polling()
        atexit.unregister(self.dismiss)

    def _keep_polling(self) -> None:
        raise NotImplementedError


class _PollingThread(BackgroundThread):
    """A thread, because a store hangs with the rank or the link that serves it."""

    def __init__(self, attendance: Attendance, poll_seconds: float) -> None:
        super().__init__("flexreduce-roll-call")
        self.attendance, self._poll_seconds = attendance, poll_seconds
        self.needed_until = time.monotonic() + 1
        self.answered_at = time.monotonic()  # It shows a store that hangs or is gone.

    def _keep_polling(self) -> None:
        while time.monotonic() < self.needed_until:
            self.attendance.poll(_WAITING)
            self.answered_at = time.monotonic()
            if self._dismissed.wait(self._poll_seconds):
                break
        self.attendance.leave()


class RollCall:
    def __init__(
        self,
        group: dist.ProcessGroup,
        comm_device: torch.device,
        connection: Connection,
        stall_seconds: float,
    ) -> None:
        self._group, self._comm_device = group, comm_device
        self._connection, self._ranks = connection, connection.ranks
        self._stall_seconds = stall_seconds
        self._thread: _PollingThread | None = None
        self._round, self._seconds, self._peer = 0, 0.0, -1
        self._poll_seconds = 0.0
        self.call: str | None = None  # What the ranks are to meet in, if that is no round.

    def still_waiting(
        self, round_: int, seconds: float, peer: int, least_timeout: float = 0
    ) -> str | None:
        """Logs once when the wait becomes a stall. At the timeout, returns a reason to raise."""
        timeout = max(group_timeout(self._group, self._comm_device), least_timeout)
        self._connection.still_waiting_at = time.monotonic()
        before = self._seconds if round_ == self._round and seconds > self._seconds else 0.0
        self._round, self._seconds, self._peer = round_, seconds, peer
        self._poll_seconds = min(self._stall_seconds, timeout) / POLLS_PER_STALL
        if seconds >= POLLS_TO_ANSWER * self._poll_seconds:
            self._keep_polling()
        waited = f"rank {self._ranks[self._group.rank()]} has waited {seconds:.0f} s"
        if seconds >= timeout:
            return f"{waited}, the process group's timeout: {self.describe_absent_ranks(round_)}"
        # The training thread and the abort watch may both see one stall.
        is_logged = time.monotonic() - self._connection.stall_logged_at < self._stall_seconds
        if before < self._stall_seconds <= seconds and not is_logged:
            self._connection.stall_logged_at = time.monotonic()
            _LOG.warning("flexreduce: %s: %s", waited, self.describe_absent_ranks(round_))
        return None

    def _keep_polling(self) -> None:
        if not groups.is_registered(self._group):
            return  # A group that was made by hand has no store.
        if self._thread is None or time.monotonic() > self._thread.needed_until:
            if self._thread:
                self._thread.dismiss()
            store = groups.store_of(self._group)
            key = f"flexreduce/{self._connection.name}"
            attendance = Attendance(store, key, self._group.rank(), len(self._ranks))
            self._thread = _PollingThread(attendance, self._poll_seconds)
            self._thread.start()
        self._thread.needed_until = time.monotonic() + 1

    def are_all_waiting(self) -> bool:
        return self._thread is not None and self._thread.attendance.missing.position == _WAITING

    def describe_absent_ranks(self, round_: int) -> str:
        thread, now = self._thread, time.monotonic()
        is_calling = thread is not None and now < thread.needed_until + 2
        is_answered = thread is not None and now - thread.answered_at < 2 * self._poll_seconds + 0.5
        missing = thread.attendance.missing if thread and is_calling and is_answered else Missing()
        if missing.count:
            names = name_ranks([self._ranks[at] for at in missing.first], missing.count)
            if self.call:
                return f"{names} not reached {self.call}. It may be stopped, slow or cut off"
            return (
                f"{names} not reached round {round_}. It may be stopped, slow, "
                "cut off, or past a backward that it skipped, for which it owes a sync_gradients()"
            )
        if missing.position:
            return (
                f"all ranks of its group are waiting in round {round_}. Look at the network, at "
                "ranks outside the group, and for collectives that only some ranks issue"
            )
        awaited = "the other ranks have"
        if self._peer >= 0 or len(self._ranks) == 2:
            peer = self._peer if self._peer >= 0 else 1 - self._group.rank()
            awaited = name_ranks([self._ranks[peer]], 1)
        cause = "Look at the network, and for collectives that only some ranks issue"
        if is_calling and not is_answered:
            cause = "Nor does the group's store answer: its host is stopped or cut off"
        return f"{awaited} not answered in round {round_}. {cause}"
