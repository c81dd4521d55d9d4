"""The object at ``FlexDDP.reducer``: the C++ reducer, under the names that DDP's callers use."""

from collections.abc import Callable, Iterable, Set
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from flexreduce import _engine, _power_sgd, _report
from flexreduce._build import load
from flexreduce._connect import connect
from flexreduce._options import Options, wants_shared_memory
from flexreduce._outputs import differentiable_tensors
from flexreduce._owner import Owner
from flexreduce._parameters import ParameterScan
from flexreduce._replicas import Facts, check_same_form
from flexreduce._roll_call import RollCall
from flexreduce.errors import SyncError
from flexreduce.stats import RoundStats, Stats


def _global_ranks(group: dist.ProcessGroup) -> list[int]:
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # A group that was made by hand.
        return list(range(group.size()))


class Reducer:
    def __init__(
        self,
        module: nn.Module,
        ignored: Set[str],
        group: dist.ProcessGroup,
        home: torch.device,
        options: Options,
    ) -> None:
        self._module, self._ignored, self._group, self._home = module, ignored, group, home
        self._options = options = options.with_defaults()
        assert options.stall_seconds is not None
        _engine.wrap_run_backward()
        self.scan = self._first_scan = ParameterScan(module, ignored)
        ranks = _global_ranks(group)
        self._roll_call = RollCall(group, home, ranks, options.stall_seconds)
        self._owner = Owner(self, self._roll_call, is_first_rank=group.rank() == 0)
        self.core = load().Reducer(
            self.scan.named,
            self.scan.dense_trainable,
            group,
            home,
            ranks,
            options.bucket_bytes,
            options.reduce_dtype,
            options.keeps_gradients_apart,
            options.lazy_bucket_allocation,
            options.unused_rounds,
            self._owner,
        )
        self.core.update_parameters(self.scan.named)
        self._groups_seen: tuple[int, int] | None = None
        self._is_connected = False
        self._has_hook = False
        self._has_told_of_layout = False
        self._has_own_divisor = False
        self._is_finalized_manually = False

    def connect(self, other_forms: Facts = ()) -> None:
        """A collective, the first time. One rank alone may copy a wrapper, so a copy waits."""
        if self._is_connected:
            return
        shareable = self._shareable_bytes()
        self._roll_call.connection = connect(self.core, self._group, self._home, shareable)
        self._is_connected = True
        try:
            check_same_form(self.core, self._group.rank(), [*self._forms(), *other_forms])
        except SyncError as error:
            self.core.break_down(str(error))
            raise

    def describe_unused(self) -> str | None:
        return _report.describe_unused(self.core.usage(), self.core.stats()[0])

    def _forms(self) -> Facts:
        """All that the first layout depends on."""
        scan, options = self._first_scan, self._options
        slotted, signatures = set(scan.dense_trainable), self.core.signatures()
        forms = [
            ("the argument bucket_cap_mb", f"{list(options.bucket_bytes) or None} bytes"),
            ("the argument reduce_dtype", str(options.reduce_dtype)),
        ]
        for at, (name, _) in enumerate(scan.named):
            kind = "" if at in slotted else ", frozen or sparse"
            forms.append((f"parameter {name!r}", signatures[at] + kind))
        return forms

    def _shareable_bytes(self) -> int | None:
        tensors = [tensor for _, tensor in self.scan.named]
        if self._has_hook or not wants_shared_memory() or not all(t.is_cpu for t in tensors):
            return None
        wire = self._options.reduce_dtype
        slotted = [tensors[position] for position in self.scan.dense_trainable]
        return sum(t.numel() * wire.itemsize if wire else t.nbytes for t in slotted)

    def follow_module(self) -> None:
        """Takes in whatever has changed since the last step: layers, accumulators and groups."""
        if not self.scan.is_current():
            self.scan = ParameterScan(self._module, self._ignored)
            self.core.update_parameters(self.scan.named)
        world = dist.distributed_c10d._world
        if self._groups_seen != (groups := (world.group_count, len(world.pg_map))):
            others = [group for group in world.pg_map if group is not self._group]
            self.core.watch_groups([self._group, *others])
            self._groups_seen = groups
        is_capturing = self._home.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.core.prepare_for_backward(is_capturing)

    def end_forward(self, output: Any, synchronises: bool) -> None:
        outputs = []
        try:
            if torch.is_grad_enabled():
                self.follow_module()
            outputs = differentiable_tensors(output) if synchronises else []
        finally:
            self.core.end_forward(synchronises, outputs)

    def set_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if self._has_hook:
            raise RuntimeError("register_comm_hook can only be called once.")
        self.core.use_comm_hook(state, _power_sgd.guard(state, hook))
        self._has_hook = True

    def stats(self) -> Stats:
        rounds, last, total, transport, overlap_off = self.core.stats()
        kernels = load().pack_kernels(self._home)
        return Stats(rounds, RoundStats(*last), RoundStats(*total), transport, kernels, overlap_off)

    # What follows is called by DDP's own methods, Join, Accelerate, Lightning and pipelining.

    def prepare_for_forward(self) -> None:
        if self._has_own_divisor:
            self.core.set_divisor(self._group.size())
            self._has_own_divisor = False

    def prepare_for_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        self.core.finish_failed_round()
        self.follow_module()
        self.core.note_last_forward(True)
        self.core.arm()

    def _set_forward_pass_work_handle(self, work: dist.Work, divide_by_initial: bool) -> None:
        if not divide_by_initial:  # As under DDP, this one setting reads the device.
            work.wait()
            self.core.set_divisor(work.result()[0].item())
            self._has_own_divisor = True

    def _rebuild_buckets(self) -> bool:
        """True once, when a comm hook's layout has become final. ZeRO's hook waits for that."""
        if self._has_told_of_layout or self.core.stats()[0] == 0:
            return False
        self._has_told_of_layout = True
        return True

    def _install_post_backward_futures(
        self, futures: Iterable[torch.futures.Future[torch.Tensor]]
    ) -> None:
        self._owner.futures += futures
        self.core.notice_next_close()

    def _set_static_graph(self) -> None:
        self.core.promise_equal_graphs()

    def _remove_autograd_hooks(self) -> None:
        self.core.detach()

    def _check_reducer_finalized(self) -> None:
        self.core.finish_failed_round()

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
                f"rank {dist.get_rank()}. Set require_manual_backward_finalization = True first"
            )
        self.core.finalize_backward()

    def _set_sparse_metadata(self, global_unique_ids: object) -> None:
        raise NotImplementedError(
            "FlexDDP does not support _set_sparse_metadata: sparse gradients need no set-up"
        )

    def _not_needed(self, *_: object) -> None:
        """Native DDP's steps for its first iteration and its timers have no counterpart here."""

    _push_all_rebuilt_params = _not_needed
    _delay_all_reduce = _not_needed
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
