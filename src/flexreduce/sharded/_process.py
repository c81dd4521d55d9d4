"""What the process tells the sharded models of: backwards, collectives and optimizer steps."""

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce import _optimizer_state
from flexreduce._build import load
from flexreduce._self_check import admit_torch
from flexreduce._torch import engine, selective_checkpoints
from flexreduce.sharded import _zero_grad
from flexreduce.sharded._backward import ShardedBackward
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._module import RUNNING, Job, ShardedModule
from flexreduce.sharded._requests import Phase
from flexreduce.sharded._runner import AT_WORK

if TYPE_CHECKING:
    from flexreduce._C import ChannelClient

# The first three involve only two ranks, and the last has a timeout and a report of its own.
_NOT_ASKED_FOR = ("send", "recv", "recv_any_source", "monitored_barrier")


def _models_of_this_thread() -> list[MeshModels]:
    backward: ShardedBackward | None = load().current_sharded_backward()
    if backward:
        return backward.concerned_models()
    return [each for each in Job.working_models() if each.training_thread == threading.get_ident()]


class _ShardedModels:
    """csrc/coordinator/sharded.h says when each method is called."""

    def new_backward(self) -> ShardedBackward:
        return ShardedBackward()

    def await_backward(self) -> bool:
        models = (model for each in _models_of_this_thread() for model in each.by_key.values())
        return any(model.awaits_backward for model in models)

    def before_collective(self, group: dist.ProcessGroup, operator: str) -> "ChannelClient | None":
        if AT_WORK.channel:
            return AT_WORK.channel.client_for(group)
        name = operator.removeprefix("c10d::").strip("_")
        if name in _NOT_ASKED_FOR:
            return None
        backward: ShardedBackward | None = load().current_sharded_backward()
        phase = backward.phase_outside_pass if backward else Phase.OUTSIDE
        place = next((each.units[0].name for each in reversed(RUNNING.calls) if each.units), "")
        for models in backward.concerned_models() if backward else Job.working_models():
            models.before_collective(group, name, place, phase)
        return None

    def before_wrapper_waits(self, group: dist.ProcessGroup) -> None:
        for models in _models_of_this_thread():
            models.before_wrapper_waits(group)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_optimizer_step(optimizer: Optimizer, *unused: Any) -> None:
    stepped = _zero_grad.parameters_of(optimizer)
    if not any(isinstance(param, DTensor) for param in stepped):
        return
    _optimizer_state.add_state_dict_hooks(optimizer)
    _zero_grad.extend_zero_grad(optimizer)
    for models in Job.working_models():
        models.negotiator.optimizer_steps += 1
        for model in models.by_key.values() if models.negotiator.phase is Phase.OUTSIDE else ():
            model.before_optimizer_step(stepped)


@functools.cache
def install() -> None:
    admit_torch()
    engine.install()
    selective_checkpoints.ignore_profiler_ranges()
    load().set_sharded_models(_ShardedModels())
    register_optimizer_step_pre_hook(_before_optimizer_step)
    os.register_at_fork(after_in_child=Job.leave_to_parent)


def take_over(native_state: Any, mesh: DeviceMesh) -> None:
    """Applies to a state that FSDP2 has just made."""
    install()
    ShardedModule.of(native_state, mesh)
