"""The object at ``FlexDDP.reducer``: the C++ reducer, under the names that DDP's callers use."""

from collections.abc import Callable, Iterable, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from flexreduce._build import load
from flexreduce._diagnose import DIAGNOSE_CALL, diagnose
from flexreduce._diagnose.advice import wrapper_remedies
from flexreduce._ranks import abort_watch, stall_watch
from flexreduce._ranks.connection import connection_of
from flexreduce._ranks.peers import Peers
from flexreduce._ranks.roll_call import RollCall
from flexreduce._replicated import power_sgd, report
from flexreduce._replicated.buffers import ModuleBuffers
from flexreduce._replicated.callbacks import Callbacks
from flexreduce._replicated.join import JoinBlock
from flexreduce._replicated.options import Options, wants_shared_memory
from flexreduce._replicated.outputs import differentiable_tensors
from flexreduce._replicated.parameters import ParameterScan
from flexreduce._replicated.replicas import Descriptions, check_same_copy, check_same_model
from flexreduce._replicated.unaveraged import UnaveragedWatch
from flexreduce._torch import engine
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import SyncError
from flexreduce.stats import RoundStats, Stats


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _name_in(module: nn.Module, parameter: torch.Tensor) -> str:
    names = (name for name, each in module.named_parameters() if each is parameter)
    return next(names, "a removed parameter")


class Reducer:
    buffers: ModuleBuffers  # The wrapper sets it.

    def __init__(
        self,
        module: nn.Module,
        ignored: Set[str],
        group: dist.ProcessGroup,
        comm_device: torch.device,
        options: Options,
        constructor_call: int | None = None,
        find_unused_parameters: bool = False,
    ) -> None:
        """`constructor_call` is that of the reducer that this is a copy of, if it is one."""
        self._module, self._ignored, self._group, self._comm_device = (
            module,
            ignored,
            group,
            comm_device,
        )
        self._options = options = options.with_defaults()
        assert options.stall_seconds is not None
        engine.install()
        self._connection = connection = connection_of(group)
        self.rank = connection.ranks[group.rank()]  # In the whole job.
        self.scan = self.scan_module()  # What the latest forward used.
        self._followed_scan = self.scan  # What the core has hooked.
        # What the latest backward found, by which time `functional_call` has swapped back.
        self._confirmed_scan = self.scan
        self.constructor_call = (
            next(connection.constructor_calls) if constructor_call is None else constructor_call
        )
        self._roll_call = RollCall(group, comm_device, connection, options.stall_seconds)
        self._callbacks = Callbacks(self, self._roll_call, group)
        self.core = load().Wrapper(
            self.scan.named,
            self.scan.dense_trainable,
            group,
            comm_device,
            dist.get_world_size() if dist.is_initialized() else group.size(),
            self.constructor_call,
            load().Options(
                options.bucket_bytes,
                options.reduce_dtype,
                options.keeps_gradients_apart,
                options.lazy_bucket_allocation,
                find_unused_parameters,
                options.unused_rounds,
            ),
            connection.core,
            self._callbacks,
        )
        connection.unconnected.add(self)
        self.unaveraged = UnaveragedWatch(self.core, partial(_name_in, module))
        self.join_block: JoinBlock | None = None
        self._first_description = self._describe_model()
        self._has_hook = False
        self._has_told_of_layout = False
        self._is_finalized_manually = False

    def connect_group(self) -> None:
        self._connection.open(self._group, self._comm_device)

    def connect(self, others: Descriptions = ()) -> None:
        """Checks the model against the other ranks', and chooses the transport.

        The first call is a collective. One rank alone may make a copy, so a copy calls this only
        when it is first used.
        """
        if self.core.number_in_group:
            return
        self.connect_group()
        if self._group.size() > 1:
            rank, unconnected = self._group.rank(), self._connection.unconnected
            check_same_model(self.core, rank, [*self._first_description, *others])
            copies = sorted(
                each.core.creation_order
                for each in unconnected
                if each.constructor_call == self.constructor_call
            )
            check_same_copy(self.core, rank, copies.index(self.core.creation_order), len(copies))
        peers = Peers(self._group, self._comm_device)
        self._connection.choose_transport(self.core, peers, self._shareable_bytes())
        self._connection.unconnected.remove(self)
        self.core.finish_connecting()
        assert self._options.stall_seconds is not None
        for watch in (stall_watch.watch, abort_watch.watch):
            watch(self._group, self._comm_device, self._connection, self._options.stall_seconds)

    def rounds(self) -> int:
        return int(self.core.stats()[0])

    def describe_unused(self) -> str | None:
        return report.describe_unused(self.core.usage(), self.rounds())

    def _describe_model(self) -> Descriptions:
        """All that the first layout depends on."""
        scan, options = self.scan, self._options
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

    def scan_module(self, own_ids: Set[int] | None = None) -> ParameterScan:
        return ParameterScan(self._module, self._ignored, f"rank {self.rank}", own_ids)

    def _update_scan(self) -> None:
        if not self.scan.is_current():
            self.scan = self.scan_module({id(tensor) for _, tensor in self._confirmed_scan.named})

    def _follow_parameters(self) -> None:
        self._update_scan()
        if self._followed_scan is not self.scan:
            self._followed_scan = self.scan
            self.core.update_parameters(self.scan.named)

    def follow_module(self) -> None:
        """Takes in whatever has changed since the last step: layers, accumulators and streams."""
        self._update_scan()
        if self._followed_scan is not self.scan:
            self.core.confirm_parameters_before_backward()
            # A checkpoint may be repeating a `functional_call`, while the round needs its hooks.
            if not is_in_backward():
                self._follow_parameters()
        self.core.prepare_for_backward(engine.is_capturing(self._comm_device))

    def confirm_parameters(self) -> None:
        if self.scan.has_doubtful_tensors:  # Those that are still there now are the module's own.
            self.scan = self.scan_module()
        self._follow_parameters()
        self._confirmed_scan = self.scan

    def is_frozen(self) -> bool:
        """Whether the module's own parameters are, and not just some that are swapped in."""
        return not self._confirmed_scan.has_trainable() and self._confirmed_scan.is_current()

    def begin_forward(self) -> None:
        self.core.begin_forward(engine.is_capturing(self._comm_device))

    def end_forward(self, output: Any, is_sync_enabled: bool) -> bool:
        """Returns whether the forward is to have a round."""
        kinds = load().ForwardKind
        kind, outputs = kinds.TRAINS_NOTHING, []
        try:
            if torch.is_grad_enabled():
                self.follow_module()
                if not is_sync_enabled:
                    kind = kinds.NO_SYNC
                elif self.scan.has_trainable():
                    outputs, kind = differentiable_tensors(output), kinds.SYNCHRONISING
        finally:
            self.core.end_forward(kind, outputs)
        return bool(kind == kinds.SYNCHRONISING)

    def abandon_forward(self) -> None:
        self.core.end_forward(load().ForwardKind.TRAINS_NOTHING, [])

    def run_round_by_hand(self) -> None:
        self.unaveraged.check_for_update()
        if self.join_block:
            self.join_block.before_round_by_hand(self)
        if self.scan.has_doubtful_tensors or not self.scan.is_current():
            self.scan = self.scan_module()
        self.follow_module()
        self.core.run_round_by_hand()

    def set_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if self._has_hook:
            raise RuntimeError("register_comm_hook can only be called once.")
        # As in torchft, where each replica has a group of its own and the hook joins them.
        is_lone_subgroup = self._group.size() == 1 and self._group is not dist.group.WORLD
        self.core.use_comm_hook(state, power_sgd.guard(state, hook), is_lone_subgroup)
        self._has_hook = True

    def stats(self) -> Stats:
        rounds, last, total, transport, overlap_off = self.core.stats()
        kernels = load().pack_kernels(self._comm_device)
        return Stats(rounds, RoundStats(*last), RoundStats(*total), transport, kernels, overlap_off)

    def diagnose(self) -> Diagnosis:
        if is_in_backward():
            raise SyncError(
                f"diagnose() was called during backward on rank {self.rank}: call it between steps"
            )
        self.connect()
        dtypes = [tensor.dtype for _, tensor in self.scan.named if tensor.requires_grad]
        widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        remedies = wrapper_remedies(
            self.stats(),
            self._options.reduce_dtype or widest,
            self.buffers.are_broadcast_between_rounds(),
        )

        def exchange(line: str) -> list[str]:
            self._roll_call.call = DIAGNOSE_CALL
            try:
                return str(self.core.exchange_lines(f"{line}\n")).splitlines()
            finally:
                self._roll_call.call = None

        return diagnose(self.rank, self.core.timer, remedies, exchange)

    # What follows is called by DDP's own methods, Join, Accelerate, Lightning and pipelining.

    def prepare_for_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        self.follow_module()
        self.core.note_last_forward(self.buffers.are_wanted_by_next_forward())
        self.core.arm_by_hand()
        self.unaveraged.note_armed_by_hand()

    def _delay_all_reduce(self) -> None:
        """TorchRec forces a sync with this. A round that is open will end with its backward."""
        if not self.core.has_open_round:
            self.run_round_by_hand()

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
        self.core.wait_for_futures_after_round()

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
