"""What `device_mesh=` does to a tensor-parallel module.

As under DDP, `parameters()` and `state_dict()` then have plain shards, and from the first forward
on the module's attributes are DTensors. DDP takes the parameters out of the module for that. Here
they stay, and an instance attribute of the same name hides each from the module's code.
"""

from typing import Any

import torch
from torch import nn

from flexreduce._torch import dtensors


def unwrap_dtensors(root: nn.Module) -> None:
    shards: dict[nn.Parameter, nn.Parameter] = {}
    places = []
    for module in root.modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if dtensors.is_dtensor(parameter):
                setattr(module, key, shards.setdefault(parameter, dtensors.unwrap(parameter)))
                places.append((module, key, dtensors.spec_of(parameter)))
    if places:
        root.register_forward_pre_hook(_DTensorAttributes(places), prepend=True)


class _DTensorAttributes:
    """They outlast the forward, since a checkpoint runs the module's code again in backward."""

    def __init__(self, places: list[tuple[nn.Module, str, Any]]) -> None:
        self._places = places
        self._made_from: dict[tuple[nn.Module, str], tuple[int, int, bool]] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *unused: Any) -> None:
        for module, key, spec in self._places:
            shard = module._parameters.get(key)
            if shard is None or dtensors.is_dtensor(shard):
                continue
            source = (id(shard), shard.data_ptr(), shard.requires_grad)
            if key not in vars(module) or self._made_from.get((module, key)) != source:
                self._made_from[module, key] = source
                vars(shard)["_st_info"] = spec  # `load_state_dict(assign=True)` makes a new shard.
                vars(module)[key] = dtensors.view_as_dtensor(shard)
