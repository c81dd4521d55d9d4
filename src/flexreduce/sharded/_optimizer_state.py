"""Lets a distributed checkpoint hold a parameter that the optimizer has never stepped.

Such a parameter has no optimizer state, but `torch.distributed.checkpoint` loads into a template
that has state for all, and fails on the missing keys. So the optimizer's state dict gets a
*placeholder* for it: the state as it would be just before a first step, with `step` 0. An optimizer
that has these hooks removes it again when it loads.
"""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from flexreduce._torch.optimizers import initial_state

_HOOKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _zeros_like_state(
    state: dict[str, Any], of: torch.Tensor, for_: torch.Tensor
) -> dict[str, Any] | None:
    """Returns None if the state's shapes do not follow from those of the parameters."""
    zeros: dict[str, Any] = {}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            zeros[key] = type(value)() if isinstance(value, int | float) else value
        elif value.shape == of.shape:
            zeros[key] = torch.zeros_like(for_, dtype=value.dtype)
        elif value.dim() == 0 or of.shape == for_.shape:
            zeros[key] = torch.zeros_like(value)
        else:
            return None
    return zeros


def _add_placeholders(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    groups = optimizer.param_groups
    stepped = [[p for p in group["params"] if optimizer.state.get(p)] for group in groups]
    for group, packed, neighbours in zip(groups, state_dict["param_groups"], stepped, strict=True):
        # Options such as `amsgrad` give each group its own keys.
        examples = neighbours or [param for params in stepped for param in params]
        for param, index in zip(group["params"], packed["params"], strict=True):
            if param.requires_grad and not optimizer.state.get(param):
                tried = (_zeros_like_state(optimizer.state[e], e, param) for e in examples)
                if zeros := next(filter(None, tried), None):
                    state_dict["state"][index] = zeros | initial_state(optimizer, group, param)


def _remove_placeholders(optimizer: Optimizer) -> None:
    for param, state in list(optimizer.state.items()):
        if state.get("step") == 0:
            del optimizer.state[param]


def add_state_dict_hooks(optimizer: Optimizer) -> None:
    """Called before each step. The checkpoint functions take one on an optimizer with no state."""
    if optimizer in _HOOKED:
        return
    _HOOKED.add(optimizer)
    # An optimizer that makes all its state in its constructor, as Adagrad does, needs none of this.
    is_known_to_be_lazy = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
        optimizer, torch.optim.Adagrad
    )
    if is_known_to_be_lazy or not optimizer.state:
        _remove_placeholders(optimizer)  # A plain `load_state_dict` may have come before the hooks.
        optimizer.register_load_state_dict_post_hook(_remove_placeholders)
    optimizer.register_state_dict_post_hook(_add_placeholders)
