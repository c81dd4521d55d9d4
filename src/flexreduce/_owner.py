"""What the C++ reducer asks of Python: to connect, to watch a long wait, to warn and to raise."""

import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist

from flexreduce._connect import shared_memory
from flexreduce._roll_call import RollCall
from flexreduce.errors import PeerBackwardError, RankLostError, SyncError

_ERRORS: dict[str, Callable[[str], SyncError]] = {
    "r": SyncError,
    "b": PeerBackwardError,
    "l": RankLostError,
}


def _warn(message: str) -> None:
    warnings.warn(f"flexreduce: {message}", RuntimeWarning, stacklevel=2)


class _Reducer(Protocol):
    def connect(self) -> None: ...
    def describe_unused(self) -> str | None: ...


class Owner:
    def __init__(self, reducer: _Reducer, roll_call: RollCall, is_first_rank: bool) -> None:
        self.futures: list[torch.futures.Future[torch.Tensor]] = []
        self._reducer = weakref.proxy(reducer)  # The collector cannot see a cycle through C++.
        self._roll_call = roll_call
        self._is_first_rank = is_first_rank

    def connect(self) -> None:
        self._reducer.connect()

    def still_waiting(self, round_: int, seconds: float, peer: int) -> str | None:
        return self._roll_call.still_waiting(round_, seconds, peer)

    def absentees(self, round_: int) -> str:
        return self._roll_call.absentees(round_)

    def raise_fault(self, kind: str, message: str) -> NoReturn:
        self._roll_call.dismiss()
        raise _ERRORS[kind](message)

    def round_closed(self) -> None:
        while self.futures:
            self.futures.pop().wait()

    def warn_bypassed(self, parameter: str) -> None:
        _warn(
            f"a backward on rank {dist.get_rank()} reached {parameter!r} without going through "
            "the wrapper's forward, so its gradients were not averaged and the replicas will "
            "drift. Call model(x) and not model.module(x), or call model.sync_gradients() on "
            "every rank after such a backward."
        )

    def warn_unfinished_backward(self) -> None:
        _warn(
            f"a backward on rank {dist.get_rank()} never finished, so its round has failed on "
            "every rank. Call zero_grad() before the next step."
        )

    def warn_unused_parameters(self) -> None:
        if self._is_first_rank and (unused := self._reducer.describe_unused()):
            _warn(unused)

    def warn_shared_memory_full(self) -> None:
        if self._is_first_rank:
            shared_memory.warn_unavailable(f"{shared_memory.FOLDER} is full")
