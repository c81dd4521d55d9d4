"""FSDP2's parameter group, changed to ask before it communicates, and to serve ranks that ask.

All that depends on how FSDP2 keeps parameters and gradients is in this file.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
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
from torch.distributed.tensor import DTensor

from flexreduce.sharded._gloo import AllToAllReduceScatter
from flexreduce.sharded._timing import Blocked, gradient_size

if TYPE_CHECKING:
    from flexreduce.sharded._passes import Passes
    from flexreduce.sharded._state import State

_forwards = itertools.count(1)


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

    number: int
    entered_at = 0  # Greater for a unit whose forward began later.
    state: "State"
    gradient_bytes: list[int]  # By parameter: the whole gradient's size as it is reduced.
    _passes: "Passes"
    _version_gathered: int
    _awaiting_all_reduce: int  # What `set_requires_all_reduce(False)` has left reduced in part.

    @staticmethod
    def convert(group: FSDPParamGroup, state: "State", passes: "Passes") -> "Unit":
        group.__class__ = Unit
        assert isinstance(group, Unit)
        group._passes, group.state, group._awaiting_all_reduce = passes, state, 0
        group._version_gathered = group._shards_version()
        group.gradient_bytes = [gradient_size(param) for param in group.fsdp_params]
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
    def is_in_forward(self) -> bool:
        return self._training_state is TrainingState.FORWARD

    @property
    def has_been_gathered(self) -> bool:
        return hasattr(self.fsdp_params[0], "_unsharded_param")

    @property
    def can_reduce_zeros_unnoticed(self) -> bool:
        """Whether a gradient that no rank had could be set back to None afterwards."""
        return (
            self.all_reduce_grads
            and not self._awaiting_all_reduce
            and not any(p.sharded_param._post_accumulate_grad_hooks for p in self.fsdp_params)
        )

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

    def _shards_version(self) -> int:
        version = 0
        for param in self.fsdp_params:
            for shard in (param.sharded_param, param._sharded_local_tensor):
                version += 0 if shard.is_inference() else shard._version
        return version

    def _parameters_in(self, bits: int) -> list[FSDPParam]:
        return [param for at, param in enumerate(self.fsdp_params) if bits >> at & 1]

    # FSDP2 calls these.

    def pre_forward(self, *args: Any, **kwargs: Any) -> Any:
        self.entered_at = next(_forwards)
        # FSDP2 would use a copy that it had kept, although an EMA, say, has updated the shards.
        is_kept = self.has_gathered_copy and self._passes.engine_call is None
        if is_kept and not self.is_in_forward and self._version_gathered != self._shards_version():
            self.drop_gathered_copy()
        return super().pre_forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unshard(self, async_op: bool = False) -> None:
        is_skipped = (
            not self.unshard_in_backward and self._training_state is TrainingState.PRE_BACKWARD
        )
        if self._all_gather_result is None and not self.is_unsharded and not is_skipped:
            self._passes.want_gather(self, async_op, self._training_state)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait_for_unshard(self) -> None:
        server = self._passes.server
        try:
            with Blocked():
                server.wait_for_gather(self)
                if self._all_gather_result and self.is_in_forward:
                    server.lookahead.keep_gather_buffer(self)
                super().wait_for_unshard()
        except Exception:
            server.channel.check_not_aborted()
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def post_backward(self, *unused: Any) -> None:
        if not self.reduce_grads and self.has_been_gathered:
            super().post_backward()
        elif self.reshard_after_backward:
            self._to_sharded()
        if self.reduce_grads:
            self._passes.reduce(self)
        self._training_state = TrainingState.POST_BACKWARD
        # FSDP2 would take the unit's next forward, under another reentrant checkpoint, for part of
        # this backward. It would give that forward no hooks, and never reduce its gradients.
        groups = self.state._fsdp_param_groups
        if self.state._training_state is TrainingState.PRE_BACKWARD and not any(
            group._training_state is TrainingState.PRE_BACKWARD for group in groups
        ):
            self.state._training_state = TrainingState.IDLE

    # The server calls the rest.

    def gather_for_use(
        self, async_op: bool, state: TrainingState, is_from_small_mesh: bool
    ) -> None:
        if self.is_sharded_post_forward and not is_from_small_mesh:
            self._to_sharded()
        if not is_from_small_mesh:
            self._version_gathered = self._shards_version()
        with self.use_training_state(state):
            if self.has_been_gathered:
                super().unshard(async_op)
            else:
                self._gather_for_the_first_time()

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
        return not self.is_sharded or self._all_gather_result is not None

    def drop_gathered_copy(self) -> None:
        with self.use_training_state(TrainingState.IDLE):
            super().wait_for_unshard()  # It orders the streams after a prefetch that was not used.
        self._to_sharded()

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

    def finish_tensor_parallel_sums(self) -> None:
        """FSDP2 would do this inside the reduce, where no check would see that a rank had not."""
        if not self.has_been_gathered or self.mesh_info.is_spmd_mesh:
            return
        for whole in (param._unsharded_param for param in self.fsdp_params if param.is_dtensor):
            if isinstance(whole, DTensor) and isinstance(whole.grad, DTensor):
                whole.grad = whole.grad.redistribute(placements=whole.placements)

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

    def reduce(self, present: int) -> None:
        """Reduces exactly these parameters, with zeros for those that have no gradient here."""
        if self._awaiting_all_reduce and present & ~self._awaiting_all_reduce:
            # Before 2.15, FSDP2 can only add a partial result to one of the same parameters.
            with _Replaced(self, all_reduce_grads=True):
                self.reduce(self._awaiting_all_reduce)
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
            if extra := self._passes.server.lookahead.extra_reduce_buffers(self):
                buffers = self.comm_ctx.reduce_scatter_max_input_buffers + extra
                stack.enter_context(
                    _Replaced(self.comm_ctx, reduce_scatter_max_input_buffers=buffers)
                )
            # The unit may be in the middle of its own backward on this rank.
            stack.enter_context(
                _Replaced(
                    self,
                    _training_state=self._training_state,
                    reduce_grads=True,
                    reduce_scatter_unused_params=False,
                    reshard_after_backward=False,
                )
            )
            super().post_backward()
        self._awaiting_all_reduce = 0 if self._partial_reduce_output is None else present

    @staticmethod
    @contextlib.contextmanager
    def _gradient_hidden(param: FSDPParam) -> Iterator[None]:
        """FSDP2 passes over a parameter that has no unsharded form yet."""
        names = {"_unsharded_param", "unsharded_accumulated_grad"} & vars(param).keys()
        with _Replaced(param, **dict.fromkeys(names)):
            del param._unsharded_param
            yield
