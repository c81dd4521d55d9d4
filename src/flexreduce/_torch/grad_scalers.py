"""Lets a rank call `GradScaler.step` although it has never had a loss to scale."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flexreduce._torch.patches import Patch

# Without any of these, torch's error for a script that has forgotten to scale its loss stands.
_IDLE_MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def note_end_of_loop(model: nn.Module, has_run_backward: bool) -> None:
    """It goes by submodules, since `model` may be a container that was made for this one loop."""
    if not has_run_backward:
        _IDLE_MODULES.update(model.modules())
        _patch_scalers()
    elif _IDLE_MODULES:
        _IDLE_MODULES.difference_update(model.modules())


@functools.cache
def _patch_scalers() -> None:
    """Nothing leads from a model to its scaler, so this applies to all."""
    Patch.GRAD_SCALER_CHECK.apply(_start_and_check)


def _start_and_check(check: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if scaler._scale is None and _IDLE_MODULES:
        devices = (each.device for module in _IDLE_MODULES for each in module.parameters())
        device = next((each for each in devices if each.type == scaler._device), scaler._device)
        scaler.scale(torch.zeros((), device=device))  # Its first call makes its state.
    return check(scaler, *args, **kwargs)
