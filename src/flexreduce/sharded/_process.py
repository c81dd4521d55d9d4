"""Hooks on the whole process: around backward, before collectives and around optimizer steps."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce import _engine
from flexreduce._build import load
from flexreduce.errors import SyncError
from flexreduce.sharded import _optimizer_state
from flexreduce.sharded._passes import EngineCall, Passes
from flexreduce.sharded._runner import Runner

if TYPE_CHECKING:
    from flexreduce._C import ChannelClient

# The first three involve only two ranks, and the last has a timeout and a report of its own.
_NOT_ASKED_FOR = ("send", "recv", "recv_any_source", "monitored_barrier")


def _end_engine_call(call: EngineCall, has_raised: bool) -> None:
    """An error about one set of ranks must not leave the others waiting."""
    errors = []
    for passes in Passes.all():
        try:
            passes.end_engine_call(call, has_raised)
        except SyncError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _around_engine(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if Passes.engine_call:
            return run_backward(*args, **kwargs)
        call = EngineCall.BACKWARD if kwargs.get("accumulate_grad") else EngineCall.AUTOGRAD_GRAD
        Passes.engine_call, has_raised = call, True
        try:
            result = run_backward(*args, **kwargs)
            has_raised = False
        finally:
            Passes.engine_call = None
            _end_engine_call(call, has_raised)
        return result

    return run


def _before_collective(group: dist.ProcessGroup, operator: str) -> "ChannelClient | None":
    if Runner.busy_channel:
        return Runner.busy_channel.client_for(group)
    name = operator.removeprefix("c10d::").strip("_")
    for passes in Passes.all() if name not in _NOT_ASKED_FOR else ():
        passes.before_collective(group, name)
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_optimizer_step(optimizer: Optimizer, *unused: Any) -> None:
    if any(isinstance(p, DTensor) for group in optimizer.param_groups for p in group["params"]):
        _optimizer_state.keep_checkpoints_whole(optimizer)
        for passes in Passes.all():
            passes.before_optimizer_step(optimizer)


@functools.cache
def install() -> None:
    _engine.install()
    engine = type(Variable._execution_engine)
    engine.run_backward = staticmethod(_around_engine(engine.run_backward))  # type: ignore[method-assign]
    load().listen_to_collectives(_before_collective)
    register_optimizer_step_pre_hook(_before_optimizer_step)
