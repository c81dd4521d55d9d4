"""Gradients that reach a shard directly, from a penalty or through `full_tensor()`."""

import functools
from collections.abc import Iterator, Sequence, Set
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from flexreduce._torch.fsdp_unit import Unit
from flexreduce.sharded._mesh_models import MeshModels


def _nodes_behind(roots: Sequence[Any]) -> Iterator[Node]:
    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_accumulating(models: MeshModels, unit: Unit, at: int, gradient: Tensor) -> Tensor:
    unit.wait_for_reduce()
    if models.negotiator.phase.can_reduce:
        models.negotiator.runner.contributed[unit.number] |= 1 << at
    return gradient if unit.direct_gradient_scale == 1 else gradient * unit.direct_gradient_scale


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _average(data_parallel_meshes: dict[DeviceMesh, DeviceMesh], gradients: tuple[Any, ...]) -> Any:
    """DTensor takes the gradient of a whole value to be the same on all ranks, and keeps a slice.

    But each rank has its own loss. The forward was a collective, so all ranks come here.
    """
    gradient = gradients[0]
    if not isinstance(gradient, DTensor) or gradient.device_mesh not in data_parallel_meshes:
        return None
    mesh = data_parallel_meshes[gradient.device_mesh]
    if not all(placement.is_replicate() for placement in gradient.placements[: mesh.ndim]):
        return None  # The user has passed `grad_placements`.
    mean = cast(DTensor, gradient.contiguous() / mesh.size())
    for group in mesh.get_all_groups():
        dist.all_reduce(mean.to_local(), group=group)
    return (mean, *gradients[1:])


def hook_gradients_of_shards(
    on_all_meshes: Sequence[MeshModels], roots: Sequence[Any], leaves: Set[Tensor]
) -> list[RemovableHandle]:
    hooks, data_parallel_meshes = [], {}
    for models in on_all_meshes:
        for unit in models.negotiator.units.values():
            for at, shard in enumerate(unit.shards):
                if shard in leaves and shard.requires_grad:
                    before = functools.partial(_before_accumulating, models, unit, at)
                    hooks.append(shard.register_hook(before))
                    if mesh := unit.data_parallel_mesh:
                        data_parallel_meshes[shard.device_mesh] = mesh
    for node in _nodes_behind(roots) if data_parallel_meshes else ():
        if node.name() == "RedistributeBackward":
            hooks.append(node.register_prehook(functools.partial(_average, data_parallel_meshes)))
    return hooks
