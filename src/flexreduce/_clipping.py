"""Clips gradients by the norm of a whole model, of which each rank holds only a part."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flexreduce._ranks.peers import global_ranks
from flexreduce._torch import dtensors


def _from_all_ranks(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each rank then combines them in one order, which an all-reduce does not promise."""
    values = value.new_empty(group.size())
    dist.all_gather_into_tensor(values, value.reshape(1), group)
    return values


@torch._disable_dynamo
def clip_grad_norm_(
    first_holders: Mapping[Tensor, int],
    groups: Sequence[dist.ProcessGroup],
    data_parallel_ranks: Collection[int],
    comm_device: torch.device,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Tensor:
    """`first_holders` gives each parameter one of the data-parallel ranks that have it, or a shard.

    A gather over each of the `groups` in turn reaches all of those ranks.
    """
    if norm_type == 0:
        raise ValueError("norm_type=0 would count a parameter once for each shard: use another")
    # The sets do not depend on which gradients there are, so all ranks issue the same collectives.
    parameters, rank = list(first_holders), dist.get_rank()
    sets: dict[tuple[Any, tuple[int, ...], int], list[Tensor]] = {}
    for parameter, first_holder in first_holders.items():
        spec = dtensors.spec_of(parameter)
        key = spec and spec.mesh, dtensors.sharded_dimensions(parameter), first_holder
        sets.setdefault(key, []).append(parameter)

    order = float(norm_type)
    combine = partial(torch.linalg.vector_norm, ord=order)
    # It leaves a norm as it is. float64 holds the square of any narrower norm.
    nothing = torch.full((), math.inf if order < 0 else 0, dtype=torch.float64, device=comm_device)
    counted = [nothing]
    for (mesh, dimensions, first_holder), members in sets.items():
        shards = [dtensors.local_gradient(each) for each in members if each.grad is not None]
        norm = nothing
        if shards := [each for each in shards if each.numel()]:
            norm = nn.utils.get_total_norm(shards, order, foreach=foreach).to(nothing)
        for dimension in dimensions:
            norm = combine(_from_all_ranks(norm, mesh.get_group(dimension)))
        # If the mesh spreads experts over data-parallel ranks, each of those now has their norm.
        sharing = (set(global_ranks(mesh.get_group(at))) for at in dimensions)
        if rank == first_holder and all(
            rank == min(each.intersection(data_parallel_ranks)) for each in sharing
        ):
            counted.append(norm)
    total: Tensor = combine(torch.stack(counted))
    for group in groups:
        total = combine(_from_all_ranks(total, group))
    # Tensor-parallel ranks each compute the gradients that they all hold, perhaps with other bits.
    meshes = dict.fromkeys(mesh for mesh, _, _ in sets if mesh)
    for group in dict.fromkeys(each for mesh in meshes for each in mesh.get_all_groups()):
        if not set(global_ranks(group)).issubset(data_parallel_ranks):
            total = _from_all_ranks(total, group).max()

    dtypes = (each.grad_dtype or each.dtype for each in parameters if each.requires_grad)
    total = total.to(reduce(torch.promote_types, dtypes, next(dtypes, torch.float32)).to_real())
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {norm_type} for the model's gradients is non-finite, so it "
            "cannot be clipped. To scale the gradients by it anyway, set error_if_nonfinite=False"
        )
    # torch's function reads only `.grad`, and cannot scale DTensors and plain tensors together.
    held: Any = [SimpleNamespace(grad=dtensors.local_shard(each.grad)) for each in parameters]
    nn.utils.clip_grads_with_norm_(held, max_norm, total, foreach)
    return total
