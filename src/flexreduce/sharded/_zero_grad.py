"""Makes `zero_grad()` clear the gradients that FSDP2 keeps out of its sight.

A gradient that waits to be reduced is on the unsharded parameter, which no optimizer has. And a
module that has stayed gathered does not list its shards. torch has no hook for `zero_grad()`, so
each module and optimizer that holds a sharded parameter gets a method of its own.
"""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flexreduce._torch.engine import is_in_backward
from flexreduce.sharded._model import Model

_MODELS: weakref.WeakSet[Model] = weakref.WeakSet()  # Those that have had a backward.


def parameters_of(holder: nn.Module | Optimizer) -> set[torch.Tensor]:
    if isinstance(holder, nn.Module):
        return set(holder.parameters())
    return {param for group in getattr(holder, "param_groups", ()) for param in group["params"]}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _zero_grad(holder: Any, set_to_none: bool = True) -> None:
    holder.__class__.zero_grad(holder, set_to_none)
    if is_in_backward():
        return  # An optimizer in backward means the gradients that have been reduced.
    everyones = (unit for model in _MODELS for unit in model.units)
    units = [unit for unit in everyones if not unit.is_sharded or unit.held_gradients()]
    cleared = parameters_of(holder) if units else set()
    for unit in units:
        unit.zero_grad(cleared, set_to_none)


def extend_zero_grad(holder: nn.Module | Optimizer) -> None:
    # Another method may clear nothing, as Accelerate's does between micro-batches.
    if type(holder).zero_grad in (nn.Module.zero_grad, Optimizer.zero_grad):
        # A copy of a module must refer to itself, and an optimizer's state must not wait for `gc`.
        target = holder if isinstance(holder, nn.Module) else weakref.proxy(holder)
        vars(holder).setdefault("zero_grad", functools.partial(_zero_grad, target))


def extend_zero_grad_of_holders(models: Iterable[Model]) -> None:
    """It looks through the heap once for each model, since nothing else leads to its holders."""
    new = [model for model in models if model not in _MODELS]
    if not new:
        return
    _MODELS.update(new)
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module | Optimizer)]
    for optimizer in (each for each in found if isinstance(each, Optimizer)):
        if any(model.has_any_of(parameters_of(optimizer)) for model in new):
            extend_zero_grad(optimizer)
    children = {id(each): vars(each).get("_modules", {}).values() for each in found}
    inside = (each for model in new for each in model.root.modules[0].modules())
    holders = {id(each): each for each in inside if next(each.parameters(), None) is not None}
    while parents := [
        each
        for each in found
        if id(each) not in holders and not holders.keys().isdisjoint(map(id, children[id(each)]))
    ]:
        holders.update((id(each), each) for each in parents)
    for module in holders.values():
        extend_zero_grad(module)
