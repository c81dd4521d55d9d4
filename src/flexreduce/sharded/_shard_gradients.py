"""Gradients that reach a shard directly, from a penalty or through `full_tensor()`."""

import functools
from collections.abc import Sequence, Set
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


def _consumers(roots: Sequence[Any]) -> dict[Any, list[Node]]:
    """For each node of the graph, the nodes that give it a gradient."""
    pending: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    consumers: dict[Any, list[Node]] = {node: [] for node in pending}
    while pending:
        node = pending.pop()
        for producer, _ in node.next_functions if node else ():
            if producer not in consumers:
                pending.append(producer)
            consumers.setdefault(producer, []).append(node)
    return consumers


def _redistributions_of(shards: Set[Tensor], roots: Sequence[Any]) -> set[Node]:
    """The nodes that redistribute a value which comes from these shards, and from no activation."""
    consumers = _consumers(roots)

    def named(name: str) -> set[Node]:
        return {node for node in consumers if node and node.name() == name}

    def computed_from(starts: Set[Node], up_to: Set[Node] = frozenset()) -> set[Node]:
        pending, found = list(starts), set(starts)
        while pending:
            unseen = set(consumers[pending.pop()]) - found - up_to
            found |= unseen
            pending += unseen
        return found

    leaves = {node for node in consumers if getattr(node, "variable", None) in shards}
    redistributions = named("RedistributeBackward")
    activations = named("_FromTorchTensorBackward") - computed_from(leaves, up_to=redistributions)
    return redistributions & computed_from(leaves) - computed_from(activations)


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
    hooks, shards, data_parallel_meshes = [], set(), {}
    for models in on_all_meshes:
        for unit in models.negotiator.units.values():
            for at, shard in enumerate(unit.shards):
                if shard in leaves and shard.requires_grad:
                    before = functools.partial(_before_accumulating, models, unit, at)
                    hooks.append(shard.register_hook(before))
                    if mesh := unit.data_parallel_mesh:
                        shards.add(shard)
                        data_parallel_meshes[shard.device_mesh] = mesh
    for node in _redistributions_of(shards, roots) if shards else ():
        hooks.append(node.register_prehook(functools.partial(_average, data_parallel_meshes)))
    return hooks
