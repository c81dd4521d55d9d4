"""Lets a rank call `GradScaler.step` although it has never had a loss to scale."""

import gc
import weakref

import torch
from torch import nn

_SEEN: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def start_grad_scalers(model: nn.Module) -> None:
    """It looks through the heap once for each model, since nothing else leads to its scaler."""
    if model in _SEEN:
        return
    _SEEN.add(model)
    for scaler in (
        each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler)
    ):
        device = next(
            (p.device for p in model.parameters() if p.device.type == scaler._device), None
        )
        if device is not None:
            scaler.scale(torch.zeros((), device=device))  # Its first call makes its state.
