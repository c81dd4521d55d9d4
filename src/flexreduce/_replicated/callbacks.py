"""The work that the C++ side leaves to Python. csrc/callbacks.h says when each is called."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch

from flexreduce._ranks import shared_memory
from flexreduce._ranks.peers import global_ranks
from flexreduce._ranks.roll_call import RollCall
from flexreduce._replicated.buffers import ModuleBuffers
from flexreduce._replicated.tracking import ParameterTracker
from flexreduce._replicated.unaveraged import UnaveragedWatch
from flexreduce._torch.groups import is_registered
from flexreduce.errors import RankLostError, SyncError

_MOST_NAMED = 12


def _warn(message: str) -> None:
    warnings.warn(f"flexreduce: {message}", RuntimeWarning, stacklevel=2)


class _Reducer(Protocol):
    buffers: ModuleBuffers
    parameters: ParameterTracker
    unaveraged: UnaveragedWatch

    def connect_group(self) -> None: ...
    def connect(self) -> None: ...
    def describe_unused(self) -> str | None: ...


class Callbacks:
    def __init__(
        self, reducer: _Reducer, roll_call: RollCall, group: torch.distributed.ProcessGroup
    ) -> None:
        self.futures: list[torch.futures.Future[torch.Tensor]] = []
        self.still_waiting = roll_call.still_waiting
        self.describe_absent_ranks = roll_call.describe_absent_ranks
        self._reducer = weakref.proxy(reducer)  # The collector cannot see a cycle through C++.
        self._is_first_rank, self._is_alone = group.rank() == 0, group.size() == 1
        self._has_warned_of_hook = False
        self._ranks = global_ranks(group) if is_registered(group) else None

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

    def broadcast_buffers(self, source: int, is_in_backward: bool, may_have_changed: bool) -> None:
        self._reducer.buffers.copy_from(source, is_in_backward, may_have_changed)

    def wait_for_futures(self) -> None:
        while self.futures:
            self.futures.pop().wait()

    def ranks_in_wrapper(self, group: torch.distributed.ProcessGroup) -> list[int]:
        if self._ranks is None or not is_registered(group):
            return []
        places = {rank: at for at, rank in enumerate(self._ranks)}
        return [places.get(rank, -1) for rank in global_ranks(group)]

    def confirm_parameters(self) -> None:
        self._reducer.parameters.confirm()

    def note_local_gradients(self, source: str, sample: list[torch.Tensor]) -> None:
        self._reducer.unaveraged.note_local_gradients(source, sample)

    def warn_newly_averaged(self, parameters: Sequence[str]) -> None:
        if self._is_alone or not self._is_first_rank:
            return
        names = ", ".join(map(repr, parameters[:_MOST_NAMED]))
        if len(parameters) > _MOST_NAMED:
            names += f" and {len(parameters) - _MOST_NAMED} more"
        _warn(
            f"parameters that were unfrozen or added after wrapping are now averaged too: {names}. "
            "Native DDP would leave their gradients local. To keep one local, list it in the "
            "module's _ddp_params_and_buffers_to_ignore before wrapping."
        )

    def warn_hook_bypassed(self, parameter: str) -> None:
        if not self._has_warned_of_hook:
            self._has_warned_of_hook = True
            _warn(
                f"the gradient of {parameter!r} did not go through the comm hook, because it is "
                "sparse, or is the first since that parameter was unfrozen or added. The process "
                "group has one rank, so if the hook averages with other replicas, they now differ. "
                "Use dense gradients, and wrap the model again after unfreezing."
            )

    def warn_unused_parameters(self) -> None:
        if self._is_first_rank and (unused := self._reducer.describe_unused()):
            _warn(unused)

    def warn_shared_memory_full(self) -> None:
        if self._is_first_rank:
            shared_memory.warn_unavailable(f"{shared_memory.FOLDER} is full")
