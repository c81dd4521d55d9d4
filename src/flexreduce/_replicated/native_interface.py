"""The methods of DDP's reducer and logger that DDP itself, Join and frameworks call."""

from collections.abc import Iterable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from flexreduce._replicated.reducer import Reducer
from flexreduce.errors import SyncError


class NativeStyleReducer(Reducer):
    """The object at ``FlexDDP.reducer``."""

    _has_told_of_layout = False
    _is_finalized_manually = False

    def prepare_for_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        self.parameters.prepare_for_backward()
        self.buffers.note_forward()
        self.core.arm_without_forward()

    def _delay_all_reduce(self) -> None:
        """TorchRec forces a sync with this. A round that is open will end with its backward."""
        if not self.core.has_open_round and not self.is_accumulating:
            self.run_round()

    def _rebuild_buckets(self) -> bool:
        """True once, when a comm hook's layout has become final. ZeRO's hook waits for that."""
        if self._has_told_of_layout or self.rounds() == 0:
            return False
        self._has_told_of_layout = True
        return True

    def _install_post_backward_futures(
        self, futures: Iterable[torch.futures.Future[torch.Tensor]]
    ) -> None:
        self._callbacks.futures += futures
        self.core.buffers.has_hook_futures = True

    def _set_static_graph(self) -> None:
        self.core.promise_static_graph()

    def _remove_autograd_hooks(self) -> None:
        self.core.detach()

    def _set_manual_finalization_required(self, required: bool) -> None:
        if required and not self._is_finalized_manually:
            self.core.forget_closed_round()
        self._is_finalized_manually = required

    def _should_finalize_after_backward(self) -> bool:
        """Only the end of backward shows that no more will be added to a gradient."""
        return True

    def _finalize_backward_manual(self) -> None:
        if not self._is_finalized_manually:
            raise SyncError(
                "finalize_backward() called but manual backward finalization is not required on "
                f"rank {self.rank}. Set require_manual_backward_finalization = True first"
            )
        self.core.finalize_backward()

    def _set_sparse_metadata(self, global_unique_ids: object) -> None:
        raise NotImplementedError(
            "FlexDDP does not support _set_sparse_metadata: sparse gradients need no set-up"
        )

    def _not_needed(self, *_: object) -> None:
        """Native DDP's steps for its first iteration, Join and timers have no counterpart here."""

    prepare_for_forward = _not_needed
    _check_reducer_finalized = _not_needed  # A round never outlives its backward.
    _set_forward_pass_work_handle = _not_needed
    _push_all_rebuilt_params = _not_needed
    _set_ddp_runtime_logging_sample_rate = _not_needed


class Logger:
    """The object at ``FlexDDP.logger``. It keeps the few fields that frameworks read."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        self._data = SimpleNamespace(
            strs_map={"module_name": type(module).__name__},
            ints_map={"rank": group.rank(), "world_size": group.size(), "static_graph": 0},
        )

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        return self._data

    def set_runtime_stats_and_log(self) -> None:
        """``FlexDDP.stats()`` has these."""

    def set_error_and_log(self, error: str) -> None:
        self._data.strs_map["error"] = error
        self._data.ints_map["has_error"] = 1

    def _set_comm_hook_name(self, name: str) -> None:
        self._data.strs_map["comm_hook"] = name

    def _set_uneven_input_join(self) -> None:
        self._data.ints_map["join_uneven_inputs"] = 1

    def _set_static_graph(self) -> None:
        self._data.ints_map["static_graph"] = 1
