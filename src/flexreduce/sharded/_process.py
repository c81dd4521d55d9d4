"""Hooks on the whole process: on backward, collectives, optimizer steps and `zero_grad()`.

Dynamo must not trace them, which it would do when they run inside a compiled function.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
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
_INPUTS_POSITION = 4  # Among the arguments of `run_backward`.


def _parameters_behind(losses: Sequence[Any]) -> set[Tensor]:
    pending, seen = [getattr(loss, "grad_fn", None) for loss in losses], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _end_engine_call(call: EngineCall, losses: Sequence[Any], has_raised: bool) -> None:
    """An error about one set of ranks must not leave the others waiting."""
    errors = []
    for passes in Passes.all():
        try:
            if call is EngineCall.BACKWARD:
                passes.stand_in_for_backward(functools.partial(_parameters_behind, losses))
            passes.end_engine_call(has_raised)
        except SyncError as error:
            errors.append(error)
        if call is EngineCall.BACKWARD:
            passes.timer.enter(load().StepPhase.BEFORE_FORWARD)
    if errors:
        raise errors[0]


def _begin_engine_call(args: Sequence[Any], kwargs: dict[str, Any]) -> EngineCall:
    inputs = args[_INPUTS_POSITION] if len(args) > _INPUTS_POSITION else ()
    is_for_data = inputs and all(type(each) is Tensor for each in inputs)
    if not kwargs.get("accumulate_grad") or is_for_data:
        return EngineCall.AUTOGRAD_GRAD
    for passes in Passes.all():
        passes.timer.enter(load().StepPhase.BACKWARD)
    return EngineCall.BACKWARD


def _around_engine(run_backward: Callable[..., Any]) -> Any:
    begin, end = map(torch.compiler.disable, (_begin_engine_call, _end_engine_call))

    def run(*args: Any, **kwargs: Any) -> Any:
        if Passes.engine_call:
            return run_backward(*args, **kwargs)
        Passes.engine_call = call = begin(args, kwargs)
        has_raised = True
        try:
            result = run_backward(*args, **kwargs)
            has_raised = False
        finally:
            Passes.engine_call = None
            end(call, args[0] if args else (), has_raised)
        return result

    return torch.compiler.disable(run, recursive=False)


def _before_collective(group: dist.ProcessGroup, operator: str) -> "ChannelClient | None":
    if Runner.busy_channel:
        return Runner.busy_channel.client_for(group)
    name = operator.removeprefix("c10d::").strip("_")
    for passes in Passes.all() if name not in _NOT_ASKED_FOR else ():
        passes.before_collective(group, name)
    return None


def _parameters_of(optimizer: Optimizer) -> Iterable[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _before_optimizer_step(optimizer: Optimizer, *unused: Any) -> None:
    if any(isinstance(param, DTensor) for param in _parameters_of(optimizer)):
        _optimizer_state.add_state_dict_hooks(optimizer)
        for passes in Passes.all():
            passes.before_optimizer_step(set(_parameters_of(optimizer)))


def _extend_zero_grad(owner: Any, parameters_of: Callable[[Any], Iterable[Tensor]]) -> None:
    """torch has no hook for it. Under FSDP2 it misses the gradients that wait to be reduced."""
    original = owner.zero_grad

    @functools.wraps(original)
    def zero_grad(self: Any, set_to_none: bool = True) -> None:
        original(self, set_to_none)
        units = [unit for passes in Passes.all() for unit in passes.units_that_hide_gradients()]
        cleared = set(parameters_of(self)) if units else set()
        for unit in units:
            unit.zero_grad(cleared, set_to_none)

    owner.zero_grad = torch.compiler.disable(zero_grad)


@functools.cache
def install() -> None:
    _engine.install()
    engine = type(Variable._execution_engine)
    engine.run_backward = staticmethod(_around_engine(engine.run_backward))  # type: ignore[method-assign]
    load().listen_to_collectives(torch.compiler.disable(_before_collective))
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_optimizer_step))
    _extend_zero_grad(Optimizer, _parameters_of)
    _extend_zero_grad(nn.Module, nn.Module.parameters)
