"""FlexDDP: DistributedDataParallel with its reducer replaced."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook, _JoinConfig
from torch.nn.parallel import DistributedDataParallel

from flexreduce import _clipping, _self_check
from flexreduce._ranks.peers import global_ranks
from flexreduce._replicated import nesting, parameters, plain_shards, replicas, report
from flexreduce._replicated.buffers import ModuleBuffers
from flexreduce._replicated.experts import ExpertGroups, describe_form
from flexreduce._replicated.join import FlexJoinHook
from flexreduce._replicated.native_interface import Logger, NativeStyleReducer
from flexreduce._replicated.options import (
    Options,
    read_options,
    refuse_optimizer_in_backward,
    refuse_unsupported,
)
from flexreduce._torch.dtensors import spec_of
from flexreduce._torch.engine import is_in_backward
from flexreduce.diagnosis import Diagnosis
from flexreduce.stats import ModuleUsage, Stats

_DDP_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_CONSTRUCTOR_CALL = "_flex_origin"  # Stored pickles have this name for it.
_DELAY_ARGUMENTS = ("delay_all_reduce_named_params", "param_to_hook_all_reduce")


class FlexDDP(DistributedDataParallel):
    """A DistributedDataParallel that gives the exact mean gradient for any graph, with no flag.

    When a synchronising ``backward()`` returns, every rank holds the same bits in each ``.grad``:
    the mean over ranks of what it would be with no wrapper, ``None`` counting as zero. A gradient
    that is ``None`` on every rank stays ``None``.

    It takes DDP's arguments, and these:

    Args:
        reduce_dtype: The type in which gradients travel and are summed, or its name, such as
            ``"bfloat16"``. By default, their own.
        stall_seconds: How long a rank waits before it logs who is missing, or ends a deadlock
            on GPUs. By default, ``FLEXREDUCE_STALL_SECONDS`` or 60.
        unused_rounds: After how many rounds to warn of parameters that no rank has used, or 0 for
            never. By default, ``FLEXREDUCE_UNUSED_ROUNDS`` or 100.
        expert_groups: From a submodule or parameter to the process group, or 1-D device mesh, of
            the ranks that hold the same experts as this one. Their gradients are summed over that
            group, and divided by the size of the wrapper's.

    Raises:
        SyncError: On every rank, if their models differ.
    """

    reducer: NativeStyleReducer  # type: ignore[assignment]
    logger: Logger  # type: ignore[assignment]

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        reduce_dtype: torch.dtype | str | None = None,
        stall_seconds: float | None = None,
        unused_rounds: int | None = None,
        expert_groups: ExpertGroups | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = _DDP_SIGNATURE.bind(self, module, *args, **kwargs).arguments
        del arguments["self"]
        refuse_unsupported(arguments)
        # torch's own tests nest a static_graph wrapper. Two FlexDDPs are slow, but still exact.
        nesting.refuse_wrapper_inside(module, FlexDDP if arguments.get("static_graph") else None)
        options = read_options(arguments, reduce_dtype, stall_seconds, unused_rounds)
        self._flex_options = dict(vars(options))
        if all(arguments.get(name) is not None for name in _DELAY_ARGUMENTS):
            # Buckets follow the order of arrival, so these are reduced late if they arrive late.
            arguments.update(dict.fromkeys(_DELAY_ARGUMENTS))

        if not isinstance(expert_groups, Mapping | None):
            raise TypeError(f"expert_groups must be a dict, not {type(expert_groups).__name__}")
        # Unless its constructor is to be no collective, a rank must hear of its peers' experts.
        self._expert_groups = expert_groups or ({} if arguments.get("init_sync", True) else None)
        mesh = arguments.get("device_mesh")
        if mesh is not None and mesh.ndim == 1 and not arguments.get("process_group"):
            if mesh._get_root_mesh() != mesh:  # DDP does this only for a slice of a larger mesh.
                plain_shards.unwrap_dtensors(module)
            self.device_mesh = mesh
            arguments.update(device_mesh=None, process_group=mesh.get_group())

        self._hidden_names = parameters.names_off_device_type(module)
        with parameters.ignoring(module, self._hidden_names):
            DistributedDataParallel.__init__(self, **{**arguments, "init_sync": False})
        # Only that constructor needs this list, and it would keep a removed layer in memory.
        self._module_parameters = []
        if arguments.get("init_sync", True):
            keeps_own_buffers = arguments.get("forward_sync_buffers") is None and (
                not self.broadcast_buffers
            )
            self._copy_first_rank(with_buffers=not keeps_own_buffers)

    def sync_gradients(self) -> None:
        """Averages whatever ``.grad`` holds now, as the end of a backward would.

        Call it in place of a backward that this rank skips while others run theirs, or on every
        rank after a backward that bypassed the wrapper.
        """
        self.reducer.sync_gradients()

    def check_replicas(self) -> None:
        """Raises `SyncError`, naming the first parameter whose bits differ between ranks.

        Every rank must call it.
        """
        reducer = self.reducer
        reducer.connect()
        named = reducer.parameters.scan_module().named
        replicas.check_same_values(reducer.core, self.process_group.rank(), named, reducer.experts)

    @torch.no_grad()
    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        """As ``torch.nn.utils.clip_grad_norm_`` on the whole model, of which it returns the norm.

        It counts each expert and each tensor-parallel shard once. If there are any, every rank
        must call it, and all get the same bits.
        """
        experts, group = self.reducer.experts, self.process_group
        arguments = max_norm, norm_type, error_if_nonfinite, foreach
        if not experts.example and not any(map(spec_of, self.parameters())):
            return nn.utils.clip_grad_norm_(self.parameters(), *arguments)
        ranks, named = global_ranks(group), self.module.named_parameters()
        first: dict[torch.Tensor, int] = {
            each: min(experts.ranks_of(name) or ranks) for name, each in named
        }
        return _clipping.clip_grad_norm_(first, [group], ranks, self.device, *arguments)

    def stats(self) -> Stats:
        """This rank's record of the last round, and its totals. It does not communicate."""
        return self.reducer.stats()

    def diagnose(self) -> Diagnosis:
        """Says where the time of recent steps went, and which rank the others wait for.

        Every rank must call it, between steps, and all get the same answer. Print it to read it.
        """
        return self.reducer.diagnose()

    def report(self, *, file: TextIO | None = None, max_rows: int | None = 18) -> None:
        """Prints this rank's table of what each module used and cost. It does not communicate.

        Args:
            file: As for ``print``.
            max_rows: More modules than this are rolled up. None gives each its own row.
        """
        usage, rank = self.reducer.core.usage(), self.reducer.rank
        print(report.describe_rounds(usage, self.stats(), rank, max_rows), file=file)

    def report_rows(self, *, max_rows: int | None = None) -> list[ModuleUsage]:
        """The rows of `report` as data. By default, each module has its own."""
        return report.module_rows(self.reducer.core.usage(), self.reducer.rounds(), max_rows)

    # Dynamo is to compile only the module, and splits its graph if it is in `_run_ddp_forward`.
    @torch._disable_dynamo(recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with torch.autograd.profiler.record_function("DistributedDataParallel.forward"):
            inputs, kwargs = self._pre_forward(*inputs, **kwargs)
            try:
                output = self._run_ddp_forward(*inputs, **kwargs)
            except BaseException:
                self.reducer.abandon_forward()
                raise
            return self._post_forward(output)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in DDP. The hook runs once for each bucket in each round, in order of index."""
        # DDP's check wants NCCL for the bf16 hooks, but Gloo sums that type too.
        is_bf16 = getattr(hook, "__name__", "").startswith("bf16_compress")
        if not (is_bf16 and self.device.type == "cpu"):
            self._check_comm_hook(hook)
        self.reducer.set_comm_hook(state, hook)
        self.logger._set_comm_hook_name(hook.__qualname__)
        self._comm_hooks.append((hook, state))

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """As in DDP."""
        self.reducer.experts.refuse(
            "Join", "a rank that had joined would not run its experts. Give it empty batches"
        )
        return FlexJoinHook(self, kwargs.get("divide_by_initial_world_size", True))

    def __getstate__(self) -> dict[str, Any]:
        self.reducer.experts.refuse(
            "pickling or copying", "a process group has no copy. Use state_dict()"
        )
        state: dict[str, Any] = super().__getstate__()
        state[_CONSTRUCTOR_CALL] = self.reducer.constructor_call
        if self.reducer.buffers.are_broadcast_between_rounds():
            # DDP's flag follows this rank's last forward, and all ranks' copies must agree.
            state["require_forward_param_sync"] = self.reducer.core.buffers.are_due
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_CONSTRUCTOR_CALL: 0, **state}
        state["_join_config"] = _JoinConfig.construct_disabled_join_config()
        state["_module_parameters"] = []
        super().__setstate__(state)

    @property
    def require_backward_grad_sync(self) -> bool:
        return bool(vars(self)["require_backward_grad_sync"])

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        vars(self)["require_backward_grad_sync"] = value
        if "reducer" in vars(self):
            self.reducer.core.set_sync_wanted(bool(value))

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        """DDP calls this to build its reducer, when it is constructed or unpickled."""
        _self_check.admit_torch()
        if hidden := vars(self).pop("_hidden_names", None):
            self.parameters_to_ignore -= hidden
            self.is_multi_device_module = True
        self._passing_sync_batchnorm_handle(self.module)
        group, options = self.process_group, Options(**self._flex_options)
        ignored, constructor_call = (
            self.parameters_to_ignore,
            vars(self).pop(_CONSTRUCTOR_CALL, None),
        )
        self.reducer = NativeStyleReducer(
            self.module,
            ignored,
            group,
            self.device,
            options,
            constructor_call,
            self.find_unused_parameters,
            vars(self).pop("_expert_groups", None),
        )
        buffers = self.reducer.buffers = ModuleBuffers(
            self, self.reducer.core, self.reducer.experts
        )
        # Only ranks with experts may have buffers, and only a round can tell the others of that.
        buffers.set_due(buffers.are_wanted_by_next_forward() and not self.reducer.experts.example)
        self.reducer.core.set_sync_wanted(self.require_backward_grad_sync)
        self.logger = Logger(self.module, group)

    def _build_debug_param_to_name_mapping(self, *_: Any) -> dict[int, str]:
        return {}  # Only the native reducer reads it.

    def _copy_first_rank(self, with_buffers: bool) -> None:
        named = self.module.named_parameters()
        state = {key: value for key, value in named if key not in self.parameters_to_ignore}
        buffers = self.named_module_buffers if with_buffers else {}
        state |= buffers
        experts, size = self.reducer.experts, self.broadcast_bucket_size
        reduced = {id(tensor) for _, tensor in self.reducer.parameters.scan.named}
        self.reducer.connect(
            [
                (f"{'buffer' if key in buffers else 'parameter'} {key!r}", describe_form(tensor))
                for key, tensor in experts.split(state.items())[0]
                if id(tensor) not in reduced
            ]
        )
        others = replicas.copy_experts_from_first_ranks(experts, state.items(), self.device, size)
        self._distributed_broadcast_coalesced([tensor.detach() for tensor in others], size)
        if with_buffers:
            self.reducer.buffers.match_by_position()

    def _sync_final_model(self, is_last_joiner: bool) -> None:
        """As DDP's, at the end of `Join`, but it leaves out buffers that differ between ranks."""
        source = self._authoritative_rank = self._find_common_rank(
            self._distributed_rank, is_last_joiner
        )
        named = self.module.named_parameters()
        tensors = [value for key, value in named if key not in self.parameters_to_ignore]
        if self.broadcast_buffers:
            self.reducer.connect_group()
            tensors += [buffer for _, buffer in self.reducer.buffers.alike_on_all_ranks()]
        self._distributed_broadcast_coalesced(
            [tensor.detach() for tensor in tensors], self.broadcast_bucket_size, source
        )

    def _distributed_broadcast_coalesced(
        self, tensors: Sequence[torch.Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        replicas.copy_from_rank(
            self.process_group, self.device, tensors, buffer_size, authoritative_rank
        )

    @torch._disable_dynamo
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outer = DistributedDataParallel._active_ddp_module
        if outer is not None and not isinstance(outer, FlexDDP):
            nesting.refuse_native_wrapper_outside(self, outer)
        self.reducer.unaveraged.before_forward()
        if block := self.reducer.join_loop:
            block.before_forward(self)
        if not self.require_forward_param_sync and self._buffers_stay_due():
            self.reducer.buffers.set_due(True)
        moved = super()._pre_forward(*inputs, **kwargs)
        self.reducer.begin_forward()
        return moved

    @torch._disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        synchronises = self.reducer.end_forward(output, self.require_backward_grad_sync)
        if self._check_sync_bufs_post_fwd():
            self._sync_buffers()
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )
        self.reducer.buffers.note_forward()
        if block := self.reducer.join_loop:
            block.after_forward(self, synchronises)
        return output

    def _buffers_stay_due(self) -> bool:
        """After a frozen forward, DDP's next one broadcasts, although no round came between."""
        return (
            torch.is_grad_enabled()
            and self.require_backward_grad_sync
            and self.reducer.buffers.are_broadcast_between_rounds()
            and not is_in_backward()
            and self.reducer.parameters.are_frozen()
        )

    def _sync_buffers(self) -> None:
        core, buffers = self.reducer.core, self.reducer.buffers
        if self.reducer.is_accumulating:
            return
        if buffers.has_hook():
            if not core.run_buffer_hook_in_turn():
                buffers.copy_from(source=0, is_in_backward=False, may_have_changed=False)
            return
        stay_due = self._buffers_stay_due()
        if stay_due or (core.buffers.are_due and not is_in_backward()):
            core.broadcast_buffers(stay_due, buffers.have_changed())
            buffers.warn_of_local_buffers()

    def _setup_in_backward_optimizers(self) -> None:
        refuse_optimizer_in_backward(self.module)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hooks = {
            dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
            dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
        }
        self.register_comm_hook(self.process_group, hooks[comm_hook_type])
        self.logger._set_comm_hook_name(str(comm_hook_type))

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> None:
        """DDP's forward tells joined ranks what to expect here. Ours are told step by step."""

    def _update_process_group(self, new_process_group: Any) -> None:
        if isinstance(new_process_group, int):  # This rank is not in it.
            return
        self.reducer.experts.refuse("a change of process group", "wrap the model again")
        self.reducer.core.detach()
        self.process_group = new_process_group
        self._has_rebuilt_buckets = False
        self._ddp_init_helper()
        if self.static_graph:
            self.reducer._set_static_graph()
        if getattr(self, "require_manual_backward_finalization", False):  # It is new in torch 2.16.
            self.reducer._set_manual_finalization_required(True)
        for hook, state in self._comm_hooks:
            self.reducer.set_comm_hook(state, hook)


def _full_signature() -> inspect.Signature:
    """For help() and for frameworks that look: DDP's arguments differ between torch versions."""
    own = inspect.signature(FlexDDP.__init__).parameters.values()
    extra = [parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY]
    return _DDP_SIGNATURE.replace(parameters=[*_DDP_SIGNATURE.parameters.values(), *extra])


FlexDDP.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]
