"""The work that the C++ side leaves to Python. csrc/callbacks.h says when each is called."""

import warnings
import weakref
from typing import Protocol

import torch
import torch.distributed as dist

from flexreduce._buffers import ModuleBuffers
from flexreduce._connect import shared_memory
from flexreduce._roll_call import RollCall
from flexreduce.errors import RankLostError, SyncError


def _warn(message: str) -> None:
    warnings.warn(f"flexreduce: {message}", RuntimeWarning, stacklevel=2)


class _Reducer(Protocol):
    buffers: ModuleBuffers

    def connect_group(self) -> None: ...
    def connect(self) -> None: ...
    def describe_unused(self) -> str | None: ...


class Callbacks:
    def __init__(self, reducer: _Reducer, roll_call: RollCall, is_first_rank: bool) -> None:
        self.futures: list[torch.futures.Future[torch.Tensor]] = []
        self.still_waiting = roll_call.still_waiting
        self.describe_absent_ranks = roll_call.describe_absent_ranks
        self._reducer = weakref.proxy(reducer)  # The collector cannot see a cycle through C++.
        self._is_first_rank = is_first_rank

    def connect_group(self) -> None:
        self._reducer.connect_group()

    def connect_wrapper(self) -> str | None:
        try:
            self._reducer.connect()
        except RankLostError:
            raise
        except SyncError as mismatch:
            return str(mismatch)
        return None

    def broadcast_buffers(self, source: int, is_in_backward: bool) -> None:
        self._reducer.buffers.broadcast(source, is_in_backward)

    def wait_for_futures(self) -> None:
        while self.futures:
            self.futures.pop().wait()

    def warn_bypassed(self, parameter: str) -> None:
        _warn(
            f"a backward on rank {dist.get_rank()} reached {parameter!r} without going through "
            "the wrapper's forward, so its gradients were not averaged and the replicas will "
            "drift. Call model(x) and not model.module(x), or call model.sync_gradients() on "
            "every rank after such a backward."
        )

    def warn_unused_parameters(self) -> None:
        if self._is_first_rank and (unused := self._reducer.describe_unused()):
            _warn(unused)

    def warn_shared_memory_full(self) -> None:
        if self._is_first_rank:
            shared_memory.warn_unavailable(f"{shared_memory.FOLDER} is full")
