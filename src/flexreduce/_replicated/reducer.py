"""Makes the C++ side of one FlexDDP, connects it to the other ranks, and tells it of forwards."""

from collections.abc import Callable, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from flexreduce import _optimizer_state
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
from flexreduce._replicated.experts import ExpertGroups, Experts, Indices, warn_of_marked_parameters
from flexreduce._replicated.join import JoinLoop
from flexreduce._replicated.options import Options, wants_shared_memory
from flexreduce._replicated.outputs import differentiable_tensors
from flexreduce._replicated.parameters import ParameterScan
from flexreduce._replicated.replicas import (
    Descriptions,
    check_same_copy,
    check_same_model,
    describe_model,
)
from flexreduce._replicated.tracking import ParameterTracker
from flexreduce._replicated.unaveraged import UnaveragedWatch
from flexreduce._torch import engine
from flexreduce._torch.dtensors import local_shard
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import SyncError
from flexreduce.stats import RoundStats, Stats


def _scan_again(
    module: nn.Module, ignored: Set[str], rank_name: str, experts: Experts, *own_ids: Set[int]
) -> ParameterScan:
    scan = ParameterScan(module, ignored, rank_name, *own_ids)
    experts.refuse_added(scan)
    return scan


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
        expert_groups: ExpertGroups | None = None,
    ) -> None:
        """`constructor_call` is that of the reducer that this is a copy of, if it is one.

        Unless `expert_groups` is None, the ranks compare their experts, which is a collective.
        """
        self._group, self._comm_device = group, comm_device
        self._options = options = options.with_defaults()
        assert options.stall_seconds is not None
        engine.install()
        self._connection = connection = connection_of(group)
        self.rank = connection.ranks[group.rank()]  # In the whole job.
        self.experts = experts = Experts(module, ignored, expert_groups or {})
        scan = ParameterScan(module, ignored, f"rank {self.rank}")
        scan_module = partial(_scan_again, module, ignored, f"rank {self.rank}", experts)
        self.constructor_call = (
            next(connection.constructor_calls) if constructor_call is None else constructor_call
        )
        self._roll_call = RollCall(group, comm_device, connection, options.stall_seconds)
        self._callbacks = Callbacks(self, self._roll_call, group)
        indices = Indices(scan.named, scan.dense_trainable, load().ExpertSetup({}, 0, []))
        if expert_groups is not None:
            indices = experts.agree(self._early_exchange(), self.rank, scan, group, comm_device)
        if group.size() > 1 and constructor_call is None:
            warn_of_marked_parameters(experts.split(scan.named)[0])
        self.core = load().Wrapper(
            indices.named,
            indices.slotted,
            group,
            indices.setup,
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
        self.parameters = ParameterTracker(self.core, comm_device, scan_module, scan)
        self.unaveraged = UnaveragedWatch(self.core, module)
        self.join_loop: JoinLoop | None = None
        self.is_accumulating = False  # Inside the loop of `accumulate`.
        _optimizer_state.serve_optimizers_of(self.parameters)
        self._first_description = describe_model(self.core, indices, experts, options)
        self._has_hook = False

    def _early_exchange(self) -> Callable[[str], str]:
        """An exchange of lines, for use before the C++ side exists."""
        self.connect_group()
        reporter = SimpleNamespace(
            still_waiting=partial(self._roll_call.still_waiting, 1),
            describe_absent_ranks=partial(self._roll_call.describe_absent_ranks, 1),
        )
        core = self._connection.core
        return load().ChannelClient(core, self._group, self._comm_device, reporter).exchange_lines  # type: ignore[no-any-return]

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

    def _shareable_bytes(self) -> int | None:
        tensors = [local_shard(tensor) for _, tensor in self.parameters.scan.named]
        # The group sums a gradient that has no slot yet, and would give it other bits.
        needs_groups = (
            self._has_hook or self.experts.example or torch.are_deterministic_algorithms_enabled()
        )
        if needs_groups or not wants_shared_memory() or not all(t.is_cpu for t in tensors):
            return None
        wire = self._options.reduce_dtype
        slotted = [tensors[position] for position in self.parameters.scan.dense_trainable]
        return sum(t.numel() * wire.itemsize if wire else t.nbytes for t in slotted)

    def begin_forward(self) -> None:
        self.core.begin_forward(engine.is_capturing(self._comm_device))

    def end_forward(self, output: Any, is_sync_enabled: bool) -> bool:
        """Returns whether the forward is to have a round."""
        kinds = load().ForwardKind
        kind, outputs = kinds.TRAINS_NOTHING, []
        try:
            if torch.is_grad_enabled():
                self.parameters.prepare_for_backward()
                if not is_sync_enabled:
                    kind = kinds.NO_SYNC
                    self.unaveraged.note_no_sync_forward()
                elif self.parameters.scan.has_trainable():
                    outputs, kind = differentiable_tensors(output), kinds.SYNCHRONISING
        finally:
            self.core.end_forward(kind, outputs)
        return bool(kind == kinds.SYNCHRONISING)

    def abandon_forward(self) -> None:
        self.core.end_forward(load().ForwardKind.TRAINS_NOTHING, [])

    def sync_gradients(self) -> None:
        # `accumulate` ends with a round in any case. And scripts from before a constant loss had a
        # round of its own call this after one.
        if not self.is_accumulating and not self.core.take_round_of_constant_loss():
            self.run_round()

    def run_round(self, failure: str | None = None) -> None:
        """With a `failure`, every rank raises that."""
        self.unaveraged.check_for_update()
        if self.join_loop:
            self.join_loop.before_sync_gradients(self)
        self.parameters.prepare_for_sync_gradients()
        self.core.sync_gradients(failure)

    def exchange(self, line: str, call: str) -> list[str]:
        """The distinct lines of all ranks. A stall report says that this rank is in `call`."""
        self._roll_call.call = call
        try:
            return str(self.core.exchange_lines(f"{line}\n")).splitlines()
        finally:
            self._roll_call.call = None

    def set_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if self._has_hook:
            raise RuntimeError("register_comm_hook can only be called once.")
        self.experts.refuse("a comm hook", "it would sum different experts. Use reduce_dtype")
        # As in torchft, where each replica has a group of its own and the hook joins them.
        is_lone_subgroup = self._group.size() == 1 and self._group is not dist.group.WORLD
        self.core.use_comm_hook(state, power_sgd.guard(state, hook), is_lone_subgroup)
        self._has_hook = True

    def stats(self) -> Stats:
        rounds, last, total, transport, overlap_off = self.core.stats()
        kernels = load().pack_kernels(self._comm_device)
        return Stats(rounds, RoundStats(*last), RoundStats(*total), transport, kernels, overlap_off)

    def diagnose(self) -> Diagnosis:
        if engine.is_in_backward():
            raise SyncError(
                f"diagnose() was called during backward on rank {self.rank}: call it between steps"
            )
        self.connect()
        dtypes = [tensor.dtype for _, tensor in self.parameters.scan.named if tensor.requires_grad]
        widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        remedies = wrapper_remedies(
            self.stats(),
            self._options.reduce_dtype or widest,
            self.buffers.are_broadcast_between_rounds(),
        )
        return diagnose(
            self.rank, self.core.timer, remedies, partial(self.exchange, call=DIAGNOSE_CALL)
        )
