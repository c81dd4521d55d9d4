"""Lets a rank call `GradScaler.step` although it has never had a loss to scale."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from flexreduce._torch.patches import Patch

_PATCH = ExitStack()


def allow_step_without_scale(device: torch.device) -> None:
    """Nothing leads from a model to its scaler, so this applies to all. `device` is the model's."""
    _PATCH.callback(Patch.GRAD_SCALER_CHECK.apply(functools.partial(_start_and_check, device)))


def require_scale_before_step() -> None:
    """Brings back torch's error for a script that has forgotten to scale its loss."""
    _PATCH.close()


def _start_and_check(
    device: torch.device, check: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any
) -> Any:
    if scaler._scale is None:
        own_device = device if device.type == scaler._device else scaler._device
        scaler.scale(torch.zeros((), device=own_device))  # Its first call makes its state.
    return check(scaler, *args, **kwargs)
