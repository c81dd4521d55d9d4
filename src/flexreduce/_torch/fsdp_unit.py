"""FSDP2's parameter group, changed to ask before it communicates, and to serve ranks that ask.

A *unit* is the parameters of one `fully_shard` call that share a mesh. The manual uses the word for
the whole call, which is a `ShardedModule` here.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
    SymmMemAllGather,
    SymmMemReduceScatter,
    foreach_all_gather,
)
from torch.distributed.fsdp._fully_shard._fsdp_common import (
    FSDPMeshInfo,
    TrainingState,
)
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from flexreduce._torch.dtensors import placed_like
from flexreduce._torch.fsdp_gloo import AllToAllReduceScatter
from flexreduce._torch.write_watch import WriteWatch


class GatherOptions(NamedTuple):
    """What FSDP2 had chosen when it wanted a gather. They decide on which streams that runs."""

    async_op: bool
    training_state: TrainingState


class UnitOwner(Protocol):
    def want_gather(self, unit: "Unit", options: GatherOptions) -> None: ...
    def wait_for_gather(self, unit: "Unit") -> None: ...
    def want_reduce(self, unit: "Unit") -> None: ...


def _gradient_bytes(param: FSDPParam) -> int:
    policy = param.mp_policy
    dtype = policy.reduce_dtype or policy.param_dtype or param.sharded_param.dtype
    return param._orig_size.numel() * dtype.itemsize


def _accumulated_grad(param: FSDPParam) -> torch.Tensor | None:
    """Where torch keeps a gradient in the reduce dtype between micro-batches, until 2.15."""
    return vars(param).get("unsharded_accumulated_grad")


def _drop_unreduced_grad(param: FSDPParam) -> None:
    param._unsharded_param.grad = None
    if _accumulated_grad(param) is not None:
        param.unsharded_accumulated_grad = None


class _Replaced:
    """Sets attributes for a block. It is a class because a generator would cost twice as much."""

    def __init__(self, target: object, **values: Any) -> None:
        self._target, self._values = target, values

    def __enter__(self) -> None:
        self._before = {name: getattr(self._target, name) for name in self._values}
        vars(self._target).update(self._values)

    def __exit__(self, *unused: object) -> None:
        vars(self._target).update(self._before)


class Unit(FSDPParamGroup):
    """A set of its parameters is an integer, with one bit for each."""

    number: int  # The same on all ranks.
    gradient_bytes: list[int]  # By parameter: the whole gradient's size as it is reduced.
    _owner: UnitOwner
    _state: FSDPState
    _awaiting_all_reduce = 0  # What `set_requires_all_reduce(False)` has left reduced in part.
    direct_gradient_scale = 1.0  # For gradients that reach a shard, and so miss the reduce.
    reduces_run = 0
    # These two end with the gathered copy.
    was_gathered_by_all_ranks = False
    _shard_watch: WriteWatch | None = None

    @staticmethod
    def convert(group: FSDPParamGroup, state: FSDPState, owner: UnitOwner) -> "Unit":
        group.__class__ = Unit
        assert isinstance(group, Unit)
        group._state, group._owner = state, owner
        group.gradient_bytes = [_gradient_bytes(param) for param in group.fsdp_params]
        if (
            type(group._reduce_scatter_comm) is DefaultReduceScatter
            and group.device.type == "cpu"
            and isinstance(group.mesh_info, FSDPMeshInfo)
            and group._reduce_scatter_process_group._get_backend(group.device).name() == "gloo"
        ):
            group._reduce_scatter_comm = AllToAllReduceScatter()
        return group

    @property
    def name(self) -> str:
        return f"'{self._module_fqn}'" if self._module_fqn else "the root module"

    @property
    def is_root(self) -> bool:
        return self._state._state_ctx.all_states[0] is self._state

    @property
    def stays_gathered_after_forward(self) -> bool:
        return self.post_forward_mesh_info is None

    @property
    def is_in_forward(self) -> bool:
        return self._training_state is TrainingState.FORWARD

    @property
    def is_in_backward(self) -> bool:
        return self._training_state is TrainingState.PRE_BACKWARD

    @property
    def shards(self) -> list[DTensor]:
        """The parameters as the optimizer has them."""
        return [cast(DTensor, param.sharded_param) for param in self.fsdp_params]

    @property
    def data_parallel_mesh(self) -> DeviceMesh | None:
        """It is None if the whole model is written in DTensors, which then sum where they must."""
        return None if self.mesh_info.is_spmd_mesh else self.mesh_info.mesh

    @property
    def is_whole_on_all_ranks(self) -> bool:
        return self.was_gathered_by_all_ranks and self.is_unsharded

    @property
    def has_been_gathered(self) -> bool:
        return hasattr(self.fsdp_params[0], "_unsharded_param")

    @property
    def can_reduce_zeros_unnoticed(self) -> bool:
        """Whether a gradient that no rank had could be set back to None afterwards."""
        return self.all_reduce_grads and not self._awaiting_all_reduce and not self.has_shard_hooks

    @property
    def has_shard_hooks(self) -> bool:
        """FSDP2 runs them after each reduce."""
        return any(p.sharded_param._post_accumulate_grad_hooks for p in self.fsdp_params)

    @property
    def uses_symmetric_memory(self) -> bool:
        return isinstance(self._all_gather_comm, SymmMemAllGather)

    def use_ordinary_memory(self) -> None:
        self._all_gather_comm = DefaultAllGather()
        if isinstance(self._reduce_scatter_comm, SymmMemReduceScatter):
            self._reduce_scatter_comm = DefaultReduceScatter()

    def parameters_among(self, tensors: set[torch.Tensor]) -> int:
        """FSDP2 has a parameter object for each state of sharding, and any of them counts."""
        names = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
        return sum(
            (not tensors.isdisjoint(map(vars(param).get, names))) << at
            for at, param in enumerate(self.fsdp_params)
        )

    def _parameters_in(self, bits: int) -> list[FSDPParam]:
        return [param for at, param in enumerate(self.fsdp_params) if bits >> at & 1]

    # FSDP2 calls these.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unshard(self, async_op: bool = False) -> None:
        is_skipped = (
            not self.unshard_in_backward and self._training_state is TrainingState.PRE_BACKWARD
        )
        if self._all_gather_result is None and not self.is_unsharded and not is_skipped:
            self._owner.want_gather(self, GatherOptions(async_op, self._training_state))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait_for_unshard(self) -> None:
        self._owner.wait_for_gather(self)

    def _to_sharded(self) -> None:
        super()._to_sharded()
        self.was_gathered_by_all_ranks = False
        if self._shard_watch:
            self._shard_watch.end()
            self._shard_watch = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def post_backward(self, *unused: Any) -> None:
        if not self.reduce_grads and self.has_been_gathered:
            super().post_backward()
        elif self.reshard_after_backward:
            self._to_sharded()
        if self.reduce_grads:
            self._owner.want_reduce(self)
        self._training_state = TrainingState.POST_BACKWARD
        # FSDP2 would take the unit's next forward, under another reentrant checkpoint, for part of
        # this backward. It would give that forward no hooks, and never reduce its gradients.
        groups = self._state._fsdp_param_groups
        if self._state._training_state is TrainingState.PRE_BACKWARD and not any(
            group._training_state is TrainingState.PRE_BACKWARD for group in groups
        ):
            self._state._training_state = TrainingState.IDLE

    # Gathering.

    def gather_for_use(
        self, options: GatherOptions, is_from_post_forward_mesh: bool, is_for_all_ranks: bool
    ) -> None:
        if self.is_sharded_post_forward and not is_from_post_forward_mesh:
            self._to_sharded()
        self.was_gathered_by_all_ranks = is_for_all_ranks
        with self.use_training_state(options.training_state):
            if self.has_been_gathered:
                super().unshard(options.async_op)
            else:
                self._gather_for_the_first_time()

    @property
    def is_gathering(self) -> bool:
        return self._all_gather_result is not None

    def finish_gather(self) -> None:
        super().wait_for_unshard()

    def _gather_for_the_first_time(self) -> None:
        """Makes the unsharded parameters, which a rank needs to contribute zeros to a reduce."""
        with torch.inference_mode(False):
            super().unshard()
            super().wait_for_unshard()

    def give_shard(self) -> torch.Event | None:
        """Takes part in a gather for other ranks. Returns the event after which it is over."""
        if not self.has_been_gathered:
            with self.use_training_state(TrainingState.IDLE):
                self._gather_for_the_first_time()
            self._to_sharded()
            return None
        if not isinstance(self.mesh_info, FSDPMeshInfo) or self.mesh_info.shard_mesh_size == 1:
            return None
        if not self.is_gathered_copy_outdated:
            # The gather could look like a write. The end of the pass renews the watch.
            self._shard_watch = None
        streams = self.comm_ctx.get_all_gather_streams(False, TrainingState.FORWARD)
        with contextlib.ExitStack() as stack:
            for param in self.fsdp_params if not self.is_sharded else ():
                stack.enter_context(_Replaced(param, sharded_state=ShardedState.SHARDED))
            group = self.mesh_info.shard_process_group
            result = foreach_all_gather(
                self.fsdp_params, group, False, *streams, self.device, self._all_gather_comm
            )
        assert result is not None
        # The output is freed on return, to the copy-in stream, while the gather may still write it.
        if result.all_gather_event is not None:
            streams[0].wait_event(result.all_gather_event)
        return result.all_gather_event

    @property
    def has_gathered_copy(self) -> bool:
        return not self.is_sharded or self.is_gathering

    def watch_shards_of_gathered_copy(self) -> None:
        if self._shard_watch is None and self.has_gathered_copy:
            storages = [param._sharded_param_data for param in self.fsdp_params]
            local = [param._sharded_local_tensor for param in self.fsdp_params]
            self._shard_watch = WriteWatch([*self.shards, *local, *storages])

    @property
    def is_gathered_copy_outdated(self) -> bool:
        return self._shard_watch is not None and self._shard_watch.has_seen_write()

    def drop_gathered_copy(self) -> None:
        """It is for use between passes."""
        self._training_state = self._state._training_state = TrainingState.IDLE
        self._state._modules_to_run_forward.clear()
        self.finish_gather()  # It orders the streams after a prefetch that was not used.
        self._to_sharded()

    # Gradients.

    def zero_grad(self, cleared: set[torch.Tensor], set_to_none: bool) -> None:
        """`zero_grad()` has seen one form of each parameter. This clears all of its gradients."""
        bits = self.parameters_among(cleared)
        for param in self._parameters_in(bits):
            forms = (param.sharded_param, param._unsharded_param)
            for grad in (*(form.grad for form in forms), _accumulated_grad(param)):
                if grad is not None and not set_to_none:
                    grad.detach().zero_()
            if set_to_none:
                param.sharded_param.grad = None
                _drop_unreduced_grad(param)
        if self._partial_reduce_output is not None and not self._awaiting_all_reduce & ~bits:
            self._partial_reduce_output.zero_()  # It stays, since all ranks must agree on that.

    @property
    def data_parallel_size(self) -> int:
        names = ("shard_mesh_size", "replicate_mesh_size")
        return math.prod(getattr(self.mesh_info, name, 1) for name in names)

    @property
    def has_dtensors(self) -> bool:
        """Whether it had any before it was sharded, as under tensor or expert parallelism."""
        return any(param.is_dtensor for param in self.fsdp_params)

    @property
    def has_whole_parameter(self) -> bool:
        """Whether only FSDP2 splits one of its parameters."""
        outer = (shard.placements[self.mesh_info.mesh.ndim :] for shard in self.shards)
        return any(all(each.is_replicate() for each in placements) for placements in outer)

    @property
    def has_unreduced_gradients(self) -> bool:
        return bool(self._awaiting_all_reduce or self.held_gradients())

    def with_sync_on(self) -> "_Replaced":
        return _Replaced(self, reduce_grads=True, all_reduce_grads=True)

    def dividing_by(self, divisor: float, ranks: int) -> "_Replaced":
        """In the block a reduce divides by this, and not by `ranks`."""
        return _Replaced(
            self,
            gradient_divide_factor=divisor,
            force_sum_reduction_for_comms=True,  # Gloo has no other way, and NVLink no faster one.
            direct_gradient_scale=ranks / divisor,
        )

    def staying_gathered_after_backward(self) -> "_Replaced":
        return _Replaced(self, reshard_after_backward=False)

    def held_gradients(self) -> int:
        """The parameters for which this rank has something to reduce."""
        if not self.has_been_gathered:
            return 0
        held = self._awaiting_all_reduce if self.all_reduce_grads else 0
        for at, param in enumerate(self.fsdp_params):
            if param._unsharded_param.grad is not None or _accumulated_grad(param) is not None:
                held |= 1 << at
        if held and self.reduce_scatter_unused_params:  # The user has asked for zeros.
            held |= sum(
                p.sharded_param.requires_grad << at for at, p in enumerate(self.fsdp_params)
            )
        return held

    @contextlib.contextmanager
    def gradients_withheld(self) -> Iterator[None]:
        """Hides this rank's gradients in the block, and restores them afterwards."""
        kept = [(p, p._unsharded_param.grad, _accumulated_grad(p)) for p in self.fsdp_params]
        for param in self.fsdp_params:
            _drop_unreduced_grad(param)
        try:
            yield
        finally:
            for param, grad, accumulated in kept:
                param._unsharded_param.grad = grad
                if accumulated is not None:
                    param.unsharded_accumulated_grad = accumulated

    def finish_tensor_parallel_sums(self) -> None:
        """FSDP2 would do this inside the reduce, where no check would see that a rank had not."""
        if not self.has_been_gathered or self.mesh_info.is_spmd_mesh:
            return
        for whole in (param._unsharded_param for param in self.fsdp_params if param.is_dtensor):
            if isinstance(whole, DTensor) and isinstance(whole.grad, DTensor):
                # This rank may serve a reduce of this unit while it waits to issue the sum, and
                # that must not take the gradient too, even if the shards have hooks.
                unsummed, whole.grad = whole.grad, None
                whole.grad = placed_like(whole, unsummed)

    def wait_for_reduce(self) -> None:
        """Makes the current stream follow the one that writes the shards' gradients."""
        self._wait_for_post_backward()

    def without_sharded_gradient(self) -> int:
        return sum((p.sharded_param.grad is None) << at for at, p in enumerate(self.fsdp_params))

    def clear_sharded_gradients(self, bits: int) -> None:
        for param in self._parameters_in(bits):
            param.sharded_param.grad = None

    def drop_unreduced_gradients(self) -> None:
        for param in self.fsdp_params if self.has_been_gathered else ():
            _drop_unreduced_grad(param)
        self.forget_partial_reduce()

    def forget_partial_reduce(self) -> None:
        self._partial_reduce_output, self._awaiting_all_reduce = None, 0
        getattr(self, "_partial_reduce_output_layout", {}).clear()

    def reduce(self, present: int, all_reduces: bool, extra_buffers: int) -> None:
        """Reduces exactly these parameters, with zeros for those that have no gradient here."""
        self.reduces_run += 1
        if vars(self).get("_orig_dtype", True) is None:
            self._init_mp_dtypes()  # FSDP2 has left them unset, since the unit began frozen.
        if self._awaiting_all_reduce and present & ~self._awaiting_all_reduce:
            # Before 2.15, FSDP2 can only add a partial result to one of the same parameters.
            self.reduce(self._awaiting_all_reduce, True, extra_buffers)
        present |= self._awaiting_all_reduce
        included = self._parameters_in(present)
        is_upcast = any(_accumulated_grad(param) is not None for param in included)
        for param in included:
            whole = param._unsharded_param
            if whole.grad is None and _accumulated_grad(param) is None:
                whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype)
            if is_upcast:  # FSDP2 wants one dtype for all the gradients of a reduce.
                param.accumulate_unsharded_grad_if_needed()
                param.to_accumulated_grad_if_needed()
        with contextlib.ExitStack() as stack:
            for param in self._parameters_in(~present & self.held_gradients()):
                stack.enter_context(self._gradient_hidden(param))
            if extra_buffers:
                buffers = self.comm_ctx.reduce_scatter_max_input_buffers + extra_buffers
                stack.enter_context(
                    _Replaced(self.comm_ctx, reduce_scatter_max_input_buffers=buffers)
                )
            if self._would_divide_twice:
                self._divide_gradients(included)
                stack.enter_context(_Replaced(self, gradient_divide_factor=None))
            # The unit may be in the middle of its own backward on this rank.
            stack.enter_context(
                _Replaced(
                    self,
                    _training_state=self._training_state,
                    reduce_grads=True,
                    all_reduce_grads=all_reduces,
                    reduce_scatter_unused_params=False,
                    reshard_after_backward=False,
                )
            )
            super().post_backward()
        self._awaiting_all_reduce = 0 if self._partial_reduce_output is None else present

    @property
    def _would_divide_twice(self) -> bool:
        """Before 2.16 torch can, with no reduce-scatter, as for an expert that one rank holds."""
        if self.gradient_divide_factor is None or torch.__version__ >= "2.16":
            return False
        return not isinstance(self.mesh_info, FSDPMeshInfo) or self.mesh_info.shard_mesh_size == 1

    def _divide_gradients(self, params: list[FSDPParam]) -> None:
        """By what is left of the factor after FSDP2's own mean."""
        rest = cast(float, self.gradient_divide_factor) / getattr(
            self.mesh_info, "replicate_mesh_size", 1
        )
        for param in params:
            if (accumulated := _accumulated_grad(param)) is not None:
                param.unsharded_accumulated_grad = accumulated / rest
            if (grad := param._unsharded_param.grad) is not None:
                param._unsharded_param.grad = grad / rest

    @staticmethod
    @contextlib.contextmanager
    def _gradient_hidden(param: FSDPParam) -> Iterator[None]:
        """FSDP2 passes over a parameter that has no unsharded form yet."""
        names = {"_unsharded_param", "unsharded_accumulated_grad"} & vars(param).keys()
        with _Replaced(param, **dict.fromkeys(names)):
            del param._unsharded_param
            yield


def named_shards(state: FSDPState) -> list[tuple[str | None, DTensor]]:
    """Those of one call of `fully_shard`. Their meshes include any of tensor parallelism."""
    params = (param for group in state._fsdp_param_groups for param in group.fsdp_params)
    return [(param._param_fqn, cast(DTensor, param.sharded_param)) for param in params]
