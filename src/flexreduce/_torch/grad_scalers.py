"""Lets a rank call `GradScaler.step` although it has never had a loss to scale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flexreduce._torch.patches import Patch

_DEVICE_OF_TYPE: dict[str, torch.device] = {}


def let_grad_scalers_step_first(model: nn.Module) -> None:
    """Nothing leads from a model to its scaler, so this applies to all, and to later ones too."""
    if (parameter := next(model.parameters(), None)) is None:
        return
    if not _DEVICE_OF_TYPE:
        Patch.GRAD_SCALER_CHECK.apply(_start_and_check)
    _DEVICE_OF_TYPE[parameter.device.type] = parameter.device


def _start_and_check(check: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if scaler._scale is None:
        device = _DEVICE_OF_TYPE.get(scaler._device, scaler._device)
        scaler.scale(torch.zeros((), device=device))  # Its first call makes its state.
    return check(scaler, *args, **kwargs)
