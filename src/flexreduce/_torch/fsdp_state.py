"""FSDP2's state of a sharded module, changed to report its calls and not to end a backward."""

import functools
from typing import Any, Protocol, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_init import _init_default_mesh
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from flexreduce._torch.fsdp_unit import Unit, UnitOwner


class StateOwner(UnitOwner, Protocol):
    def begin_call(self, *unused: Any) -> None: ...
    def end_call(self, *unused: Any) -> None: ...
    def on_backward_hook(self) -> None: ...
    def abandon_forward(self) -> None: ...


class ModuleState(FSDPState):
    """There is one for each call of `fully_shard`, which may have been given several modules."""

    owner: StateOwner

    @staticmethod
    def convert(native: FSDPState, owner: StateOwner) -> "ModuleState":
        native.__class__ = _class_over(cast(type, type(native)))
        state = cast(ModuleState, native)
        state.owner = owner
        for module in state.modules:
            # These enclose FSDP2's own hooks.
            module.register_forward_pre_hook(owner.begin_call, prepend=True)
            module.register_forward_hook(owner.end_call, always_call=True)
        return state

    def convert_units(self) -> list[Unit]:
        return [Unit.convert(group, self, self.owner) for group in self._fsdp_param_groups]

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return self._modules

    @property
    def device(self) -> torch.device:
        return self._device

    def states_of_model(self) -> list[FSDPState]:
        """The root's comes first. Unless a module above this one has run, this becomes the root."""
        self._lazy_init()
        return self._state_ctx.all_states

    def states_below(self) -> list[FSDPState]:
        """They include this one."""
        inner = (each for module in self.modules for each in module.modules())
        return list(dict.fromkeys(filter(None, map(self._get_state_for_module, inner))))

    # Forward.

    # The module's hooks were bound to FSDP2's own two methods. So only a method that was given to
    # `register_fsdp_forward_method` comes to these.

    def _pre_forward(self, *arguments: Any) -> Any:
        self.owner.begin_call()
        return super()._pre_forward(*arguments)

    def _post_forward(self, *arguments: Any) -> Any:
        output = super()._post_forward(*arguments)
        self.owner.end_call()
        return output

    def end_outermost_call(self) -> None:
        """FSDP2 would wait for the other modules of a list, and until then start no new forward."""
        if self._state_ctx.iter_forward_root is self:
            self._state_ctx.iter_forward_root = None

    def undo_unfinished_forward(self) -> bool:
        """Returns whether there was one. The model is then ready for another."""
        if self._state_ctx.iter_forward_root is not self:
            return False
        for state in self._state_ctx.all_states:
            state._modules_to_run_forward.clear()
            state._training_state = TrainingState.IDLE
            for group in state._fsdp_param_groups:
                if group._training_state is TrainingState.FORWARD:
                    group.reshard()
                    group._training_state = TrainingState.IDLE
        return True

    def _reset_iter_state(self) -> None:
        self.owner.abandon_forward()
        super()._reset_iter_state()
        for unit in self._units_of_model():
            unit.forget_partial_reduce()

    # Backward.

    def enter_backward(self) -> None:
        """Does what FSDP2's hook on the module's outputs does, unless that has been done."""
        if self._training_state is not TrainingState.PRE_BACKWARD:
            self._pre_backward(cast(Any, None))

    def _register_root_post_backward_final_callback(self) -> None:
        """FSDP2 would end the backward with the current task, which may be a checkpoint's."""
        self.owner.on_backward_hook()

    def end_backward(self) -> None:
        context: Any = self._state_ctx
        if getattr(context, "manual_backward_finalization_active", False) is None:  # From 2.15.
            context.manual_backward_finalization_active = context.manual_backward_finalization
        for unit in self._units_of_model():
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
        for unit in self._units_of_model():
            vars(unit)["_post_backward_pending"] = True
        super().finalize_backward(**options)  # type: ignore[misc]
        for unit in self._units_of_model():
            vars(unit)["_post_backward_pending"] = not unit.reduce_grads

    def _units_of_model(self) -> list[Unit]:
        """There are none before its first forward."""
        groups = (each for state in self._state_ctx.all_states for each in state._fsdp_param_groups)
        return [group for group in groups if isinstance(group, Unit)]


@functools.cache
def _class_over(native: type) -> type:
    """torch's `replicate` has a subclass of FSDP2's state."""
    return ModuleState if native is FSDPState else type(native.__name__, (ModuleState, native), {})


def default_mesh() -> DeviceMesh:
    return _init_default_mesh()
