"""FSDP2's state of a module, changed to tell `Passes` where forward and backward begin and end."""

import functools
import sys
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from flexreduce._build import load
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import SyncError
from flexreduce.sharded import _models, _process
from flexreduce.sharded._passes import Passes
from flexreduce.sharded._unit import Unit


class State(FSDPState):
    key: str  # The same on all ranks.
    mesh: DeviceMesh
    _passes: Passes | None = None  # From the model's first forward on.

    @property
    def root(self) -> "State":
        return cast(State, self._state_ctx.all_states[0])

    @property
    def units(self) -> list[Unit]:
        """Those of the whole model."""
        states = self._state_ctx.all_states
        return [cast(Unit, group) for state in states for group in state._fsdp_param_groups]

    @property
    def reduces_gradients(self) -> bool:
        """Whether gradient sync is on for any parameter that can have a gradient."""
        params = (p for unit in self.units if unit.reduce_grads for p in unit.fsdp_params)
        return any(param.sharded_param.requires_grad for param in params)

    def convert_tree(self, passes: Passes) -> list[Unit]:
        """Takes over the whole model, including modules that torch's `fully_shard` sharded."""
        for state in self._state_ctx.all_states:
            converted = _convert(state)
            converted._passes = passes
            for group in state._fsdp_param_groups:
                Unit.convert(group, converted, passes)
            for module in state._modules if len(state._modules) > 1 else ():
                module.register_forward_hook(converted._after_forward_of_part, always_call=True)
        self._modules[0].register_forward_hook(self._after_root_forward, always_call=True)
        return self.units

    def _connected_passes(self) -> Passes:
        load().listen_on_this_thread()
        if self._passes is not None:
            return self._passes
        self._lazy_init()
        if not isinstance(self.root, State):
            raise SyncError(
                f"a {type(self._modules[0]).__name__} was sharded by flexreduce.fully_shard, but "
                "the root module by torch's fully_shard. Use flexreduce's for the root too"
            )
        return Passes.of_new_model(self.root)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def sync_gradients(self) -> None:
        """Takes the place of a backward, on a rank that has nothing to learn from in this step.

        The rank serves its shards to its peers until their backward ends, and receives its part of
        the mean gradient, to which it counts as zeros. It need not have run a forward. One call
        stands for one backward, however many sharded models that reaches. While gradient sync is
        off, it does nothing.
        """
        self._connected_passes().sync_gradients(self.root)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def diagnose(self) -> Diagnosis:
        """As `FlexDDP.diagnose`. Every rank of the model's mesh must call it, between steps."""
        return self._connected_passes().diagnose()

    # Forward. FSDP2's own hooks are bound already, so these override methods that they call.

    def _root_pre_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._state_ctx.iter_forward_root is None or self._passes is None:
            self._connected_passes().begin_forward(self)
        return super()._root_pre_forward(module, args, kwargs)

    def _force_complete_incomplete_states(self, output: Any) -> Any:
        output = super()._force_complete_incomplete_states(output)
        if self._passes and self._passes.is_forward_of(self):
            self._passes.end_forward(self)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_root_forward(self, *unused: Any) -> None:
        """If the forward raised, leaves the model ready for another, or for `sync_gradients`."""
        if self._state_ctx.iter_forward_root is not self or Passes.engine_call:
            return
        if sys.exc_info()[0] is None:
            return
        for state in self._state_ctx.all_states:
            state._modules_to_run_forward.clear()
            state._training_state = TrainingState.IDLE
        for unit in self.units:
            if unit.is_in_forward:
                unit.reshard()
                unit._training_state = TrainingState.IDLE
        self._state_ctx.iter_forward_root = None
        self._leave_forward()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward_of_part(self, *unused: Any) -> None:
        """A script that calls one module of a unit leaves the pass open, and runs its own code."""
        if self._passes and self._passes.is_forward_of(self):
            self._passes.server.channel.end_tracking()

    def _reset_iter_state(self) -> None:
        self._leave_forward()
        super()._reset_iter_state()
        for unit in self.units if self._passes else ():
            unit.forget_partial_reduce()

    def _leave_forward(self) -> None:
        if self._passes and any(map(self._passes.is_forward_of, self._state_ctx.all_states)):
            self._passes.leave_forward()

    # Backward.

    def _register_root_post_backward_final_callback(self) -> None:
        """FSDP2 would end the backward with the current task, which may be a checkpoint's."""
        if Passes.engine_call is None:
            raise SyncError(
                "flexreduce.fully_shard needs backward to be started by torch.autograd in Python"
            )
        assert self._passes is not None
        self._passes.reach(self.root)

    def end_backward(self) -> None:
        context: Any = self._state_ctx
        if getattr(context, "manual_backward_finalization_active", False) is None:  # From 2.15.
            context.manual_backward_finalization_active = context.manual_backward_finalization
        for unit in self.units:
            if not unit.is_sharded:  # FSDP2 reshards only the units that have had no backward.
                unit._training_state = TrainingState.IDLE
        self._root_post_backward_final_callback()

    def end_autograd_grad_in_forward(self) -> None:
        for state in self._state_ctx.all_states:
            if state._training_state is TrainingState.PRE_BACKWARD:
                for group in state._fsdp_param_groups:
                    group.post_backward()

    def finalize_backward(self, **options: Any) -> None:
        """From 2.15. Ranks have marked different units, and all must ask about the same ones."""
        for unit in self.units if self._passes else ():
            vars(unit)["_post_backward_pending"] = True
        super().finalize_backward(**options)  # type: ignore[misc]
        for unit in self.units if self._passes else ():
            vars(unit)["_post_backward_pending"] = not unit.reduce_grads


@functools.cache
def _class_over(native: type) -> type:
    """torch's `replicate` has a subclass of FSDP2's state."""
    return State if native is FSDPState else type(native.__name__, (State, native), {})


def _convert(state: FSDPState) -> State:
    if not isinstance(state, State):
        state.__class__ = _class_over(cast(type, type(state)))
    return cast(State, state)


def take_over(native: FSDPState, mesh: DeviceMesh) -> None:
    """Applies to a state that FSDP2 has just made."""
    if isinstance(native, State):
        return
    _process.install()
    state = _convert(native)
    state.key, state.mesh = _models.register(state, mesh), mesh
    for module in state._modules:
        for name in ("sync_gradients", "diagnose"):
            if not hasattr(type(module), name) and name not in module._modules:
                vars(module).setdefault(name, getattr(state, name))
