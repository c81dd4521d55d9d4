"""The state that one of torch's own optimizers makes for a parameter before its first step."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer


def initial_state(optimizer: Optimizer, group: dict[str, Any], param: torch.Tensor) -> Any:
    """It is empty for an optimizer from elsewhere. Not all of it is zero: NAdam's and Rprop's."""
    init_group = getattr(type(optimizer), "_init_group", None)
    if init_group is None or not init_group.__module__.startswith("torch.optim."):
        return {}
    stand_in, twin = param.detach(), object.__new__(type(optimizer))
    stand_in.grad = torch.zeros_like(stand_in)
    vars(twin).update(vars(optimizer), state=defaultdict(dict))
    # After the optimizer and the group, it takes lists to fill.
    lists: list[list[Any]] = [[] for _ in list(inspect.signature(init_group).parameters)[2:]]
    init_group(twin, {**group, "params": [stand_in]}, *lists)
    return twin.state[stand_in]
