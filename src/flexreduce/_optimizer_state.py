"""Lets a distributed checkpoint hold a parameter that the optimizer has never stepped.

Such a parameter has no optimizer state, but `torch.distributed.checkpoint` loads into a template
that has state for all, and fails on the missing keys. So the optimizer's state dict gets a
*placeholder* for it: the state as it would be just before a first step, with `step` 0. An optimizer
that has these hooks removes it again when it loads.

Only torch's optimizers tell what that state is. For others it is zeros, which could be wrong in an
optimizer without these hooks, so it is added only where a distributed checkpoint needs it. Those
zeros are negative, so that a rank can tell them from a real state by its own shard alone.
"""

import functools
import traceback
import weakref
from collections.abc import Set
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce._torch.dtensors import is_dtensor, local_shard
from flexreduce._torch.optimizers import initial_state


class _Parameters(Protocol):
    def has_any_of(self, ids: Set[int]) -> bool: ...


_HOOKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_OF_WRAPPERS: weakref.WeakSet[_Parameters] = weakref.WeakSet()
_OF_NO_WRAPPER: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _zeros_like_state(
    state: dict[str, Any], of: torch.Tensor, for_: torch.Tensor
) -> dict[str, Any] | None:
    """Returns None if the state's shapes do not follow from those of the parameters."""
    zeros: dict[str, Any] = {}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            zeros[key] = type(value)() if isinstance(value, int | float) else value
        elif value.shape == of.shape:
            zeros[key] = torch.full_like(for_, -0.0, dtype=value.dtype)
        elif value.dim() == 0 or of.shape == for_.shape:
            zeros[key] = torch.full_like(value, -0.0)
        else:
            return None
    return zeros


def _is_called_by_distributed_checkpoint() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def _add_placeholders(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    groups = optimizer.param_groups
    stepped = [[p for p in group["params"] if optimizer.state.get(p)] for group in groups]
    if not any(stepped):
        return
    has_own_step = not type(optimizer).step.__module__.startswith("torch.optim.")
    needs_all = _is_called_by_distributed_checkpoint()
    for group, packed, neighbours in zip(groups, state_dict["param_groups"], stepped, strict=True):
        # Options such as `amsgrad` give each group its own keys.
        examples = neighbours or [param for params in stepped for param in params]
        for param, index in zip(group["params"], packed["params"], strict=True):
            if index in state_dict["state"]:
                # Ranks gather the states in this order. One whose shard is empty has not seen that
                # it loaded a placeholder, and so has that in another place.
                state_dict["state"][index] = state_dict["state"].pop(index)
            if not param.requires_grad or optimizer.state.get(param):
                continue
            state = initial_state(optimizer, group, param)
            if has_own_step and all(optimizer.state[e].keys() != state.keys() for e in examples):
                state = {}  # A subclass inherits `_init_group`, and need not use it.
            if not state and (needs_all or is_dtensor(param)):
                tried = (_zeros_like_state(optimizer.state[e], e, param) for e in examples)
                state = next(filter(None, tried), None)
            if state:
                state_dict["state"][index] = state


def _is_zero(value: Any) -> bool:
    """A placeholder has no sparse or quantized tensor, and those may lack the operator."""
    if isinstance(value, torch.Tensor):
        shard = local_shard(value)
        return type(shard) is torch.Tensor and shard.layout == torch.strided and not shard.any()
    return not isinstance(value, int | float) or value == 0


def _is_negative_zeros(state: dict[str, Any]) -> bool:
    if not all(map(_is_zero, state.values())):
        return False
    shards = (local_shard(v) for v in state.values() if isinstance(v, torch.Tensor))
    signed = [each.real for each in shards if each.is_floating_point() or each.is_complex()]
    return any(each.numel() for each in signed) and all(each.signbit().all() for each in signed)


def _is_first_state(optimizer: Optimizer, group: dict[str, Any], param: torch.Tensor) -> bool:
    """A warm restart sets `step` to 0 too, but it keeps its moments."""
    state = optimizer.state[param]
    if not _is_zero(state.get("step", 1)):
        return False
    first = initial_state(optimizer, group, param)
    return all(_is_zero(value) for key, value in state.items() if _is_zero(first.get(key)))


def _remove_placeholders(is_lazy: bool, optimizer: Optimizer) -> None:
    """An optimizer that is not lazy has made its first state itself, and needs that."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if isinstance(state := optimizer.state.get(param), dict) and (
                _is_negative_zeros(state) or (is_lazy and _is_first_state(optimizer, group, param))
            ):
                del optimizer.state[param]


def add_state_dict_hooks(optimizer: Optimizer) -> None:
    """Called before each step. The checkpoint functions take one on an optimizer with no state."""
    if optimizer in _HOOKED:
        return
    _HOOKED.add(optimizer)
    # Some optimizers make all their state in the constructor, as Adagrad does.
    is_known_to_be_lazy = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
        optimizer, torch.optim.Adagrad
    )
    remove = functools.partial(_remove_placeholders, is_known_to_be_lazy or not optimizer.state)
    remove(optimizer)  # A plain `load_state_dict` may have come before the hooks.
    optimizer.register_load_state_dict_post_hook(remove)
    optimizer.register_state_dict_post_hook(_add_placeholders)


def serve_optimizers_of(parameters: _Parameters) -> None:
    """An optimizer that holds one of these gets the hooks at its next step."""
    _OF_WRAPPERS.add(parameters)
    _OF_NO_WRAPPER.clear()
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    def before_step(optimizer: Optimizer, *unused: Any) -> None:
        if torch.compiler.is_compiling() or optimizer in _HOOKED or optimizer in _OF_NO_WRAPPER:
            return
        ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if any(each.has_any_of(ids) for each in _OF_WRAPPERS):
            add_state_dict_hooks(optimizer)
        else:
            _OF_NO_WRAPPER.add(optimizer)

    register_optimizer_step_pre_hook(before_step)
