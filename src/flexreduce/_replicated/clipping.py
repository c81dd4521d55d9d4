"""Clips gradients by the norm of a whole model, of which each rank holds only a part."""

import math
from collections.abc import Sequence
from functools import reduce
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flexreduce._ranks.peers import global_ranks
from flexreduce._replicated.experts import Experts
from flexreduce._torch import dtensors


def _from_all_ranks(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each rank then combines them in one order, which an all-reduce does not promise."""
    values = value.new_empty(group.size())
    dist.all_gather_into_tensor(values, value.reshape(1), group)
    return values


class _WholeNorm:
    def __init__(self, order: float, foreach: bool | None, device: torch.device) -> None:
        self._order, self._foreach = order, foreach
        # It leaves a norm as it is. float64 holds the square of any narrower norm.
        self.nothing = torch.full(
            (), math.inf if order < 0 else 0.0, dtype=torch.float64, device=device
        )

    def combine(self, norms: Tensor) -> Tensor:
        return cast(Tensor, torch.linalg.vector_norm(norms, self._order or 1))

    def over_mesh(
        self, parameters: Sequence[Tensor], mesh: Any, dimensions: Sequence[int]
    ) -> Tensor:
        """A collective, for parameters that are all sharded along these dimensions of one mesh."""
        shards = [dtensors.local_gradient(each) for each in parameters if each.grad is not None]
        norm = self.nothing
        if shards := [each for each in shards if each.numel()]:
            norm = nn.utils.get_total_norm(shards, self._order, foreach=self._foreach).to(norm)
        for dimension in dimensions:
            norm = self.combine(_from_all_ranks(norm, mesh.get_group(dimension)))
        return norm


def clip_grad_norm_(
    module: nn.Module,
    experts: Experts,
    group: dist.ProcessGroup,
    comm_device: torch.device,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Tensor:
    named = list(module.named_parameters())
    parameters = [parameter for _, parameter in named]
    if not experts.example and not any(map(dtensors.spec_of, parameters)):
        return nn.utils.clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, foreach
        )

    # The sets do not depend on which gradients there are, so all ranks issue the same collectives.
    wrapper_ranks, rank = global_ranks(group), dist.get_rank()
    sets: dict[tuple[Any, tuple[int, ...], int], list[Tensor]] = {}
    for name, parameter in named:
        spec, holders = dtensors.spec_of(parameter), experts.ranks_of(name) or wrapper_ranks
        key = spec and spec.mesh, dtensors.sharded_dimensions(parameter), holders[0]
        sets.setdefault(key, []).append(parameter)

    whole = _WholeNorm(float(norm_type), foreach, comm_device)
    counted = [whole.nothing]
    for (mesh, dimensions, first_holder), members in sets.items():
        norm = whole.over_mesh(members, mesh, dimensions)
        # If the mesh spreads experts over the wrapper's ranks, each of those now has their norm.
        sharing = (set(global_ranks(mesh.get_group(at))) for at in dimensions)
        if rank == first_holder and all(
            rank == min(each.intersection(wrapper_ranks)) for each in sharing
        ):
            counted.append(norm)
    total = whole.combine(_from_all_ranks(whole.combine(torch.stack(counted)), group))
    # Tensor-parallel ranks each compute the gradients that they all hold, perhaps with other bits.
    meshes = dict.fromkeys(mesh for mesh, _, _ in sets if mesh)
    for each in (each for mesh in meshes for each in mesh.get_all_groups()):
        total = _from_all_ranks(total, each).max()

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
