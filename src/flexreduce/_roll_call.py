"""Finds out, through the group's store, which ranks a long wait is for.

A rank that has waited a while signs a list again and again, and a rank that has stopped signing, or
never began, is missing. A healthy job signs nothing and has no thread.
"""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

_LOG = logging.getLogger("flexreduce")
_MOST_NAMED = 8
_BEATS_PER_STALL = 12
_BEATS_TO_ANSWER = 3


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> float:
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # A backend need not say.
        return dist.constants.default_pg_timeout.total_seconds()


def _name_ranks(ranks: list[int]) -> str:
    names = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED])
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"{names}{more} {'has' if len(ranks) == 1 else 'have'}"


class _Signer(threading.Thread):
    """A thread, because a store hangs with the rank or the link that serves it."""

    def __init__(self, store: Any, key: str, rank: int, beat: float) -> None:
        super().__init__(name="flexreduce-roll-call", daemon=True)
        self._store, self._key, self._rank, self._beat = store, key, rank, beat
        self.needed_until = time.monotonic() + 1
        self.reads_list = True
        self.present: set[int] | None = None
        self.answered_at = time.monotonic()
        self.dismissed = threading.Event()

    def run(self) -> None:
        lengths: deque[int] = deque(maxlen=_BEATS_TO_ANSWER + 1)
        with suppress(RuntimeError):  # The store is gone, which `answered_at` will show.
            # A FileStore drops an append that equals all that the key holds.
            self._store.append(self._key, " ")
            while time.monotonic() < self.needed_until:
                self._store.append(self._key, f"{self._rank} ")
                if self.reads_list:
                    signatures = self._store.get(self._key)
                    lengths.append(len(signatures))
                    if len(lengths) == lengths.maxlen:
                        self.present = set(map(int, signatures[lengths[0] :].split()))
                else:
                    lengths.clear()
                    self._store.check([self._key])  # An append does not wait for an answer.
                self.answered_at = time.monotonic()
                if self.dismissed.wait(self._beat):
                    return


class RollCall:
    def __init__(
        self, group: dist.ProcessGroup, home: torch.device, ranks: list[int], stall_seconds: float
    ) -> None:
        self.connection = ""
        self._group, self._home, self._ranks = group, home, ranks
        self._stall_seconds = stall_seconds
        self._signer: _Signer | None = None
        self._round, self._seconds, self._peer = 0, 0.0, -1
        self._beat = 0.0

    def still_waiting(self, round_: int, seconds: float, peer: int) -> str | None:
        """Logs once when the wait becomes a stall. At the timeout, returns a reason to raise."""
        timeout = group_timeout(self._group, self._home)
        before = self._seconds if round_ == self._round and seconds > self._seconds else 0.0
        self._round, self._seconds, self._peer = round_, seconds, peer
        self._beat = min(self._stall_seconds, timeout) / _BEATS_PER_STALL
        if seconds >= _BEATS_TO_ANSWER * self._beat:
            signer = self._keep_signing()
            # The list grows with the job's size, so it is read only when a message is nearly due.
            lead = (_BEATS_PER_STALL - _BEATS_TO_ANSWER) * self._beat
            signer.reads_list = seconds <= self._stall_seconds or seconds >= timeout - lead
        if seconds >= timeout:
            return f"{self._describe()}, the process group's timeout: {self.absentees(round_)}"
        if before < self._stall_seconds <= seconds:
            _LOG.warning("flexreduce: %s: %s", self._describe(), self.absentees(round_))
        return None

    def _describe(self) -> str:
        me = self._ranks[self._group.rank()]
        return f"rank {me} has waited {self._seconds:.0f} s"

    def _keep_signing(self) -> _Signer:
        if self._signer is None or time.monotonic() > self._signer.needed_until:
            store = dist.distributed_c10d._get_process_group_store(self._group)
            key = f"flexreduce/{self.connection}/waiting"
            self._signer = _Signer(store, key, self._group.rank(), self._beat)
            self._signer.start()
        self._signer.needed_until = time.monotonic() + 1
        return self._signer

    def dismiss(self) -> None:
        """A thread that is inside the store when Python exits would abort the process."""
        if self._signer:
            self._signer.dismissed.set()
            self._signer.join(0.5)
            self._signer = None

    def absentees(self, round_: int) -> str:
        signer, now = self._signer, time.monotonic()
        is_calling = signer is not None and now < signer.needed_until + 2
        is_answered = signer is not None and now - signer.answered_at < 2 * self._beat + 0.5
        missing = []
        if signer and is_calling and is_answered and signer.present is not None:
            missing = [rank for at, rank in enumerate(self._ranks) if at not in signer.present]
        if missing:
            return (
                f"{_name_ranks(missing)} not reached round {round_}. It may be stopped, slow, "
                "cut off, or past a backward that it skipped, for which it owes a sync_gradients()"
            )
        awaited = "the other ranks have"
        if self._peer >= 0 or len(self._ranks) == 2:
            peer = self._peer if self._peer >= 0 else 1 - self._group.rank()
            awaited = _name_ranks([self._ranks[peer]])
        cause = "Look at the network, and for collectives that only some ranks issue"
        if is_calling and not is_answered:
            cause = "Nor does the group's store answer: its host is stopped or cut off"
        return f"{awaited} not answered in round {round_}. {cause}"
