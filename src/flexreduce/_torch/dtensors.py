"""Reads and makes the local shards of DTensors. csrc/gradients/dtensor.h calls these too.

Each function takes any tensor. It does not import DTensor, which would add a second to every start.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "_spec")


def spec_of(tensor: Any) -> Any:
    """The mesh and placements, or None. They stay on a shard that has been unwrapped."""
    return tensor._spec if is_dtensor(tensor) else getattr(tensor, "_st_info", None)


def local_shard(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def placed_like(parameter: Any, gradient: Any) -> Tensor:
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient  # type: ignore[no-any-return]


def local_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if (placed := placed_like(parameter, gradient)) is not gradient:
        parameter.grad = placed
    return local_shard(placed)


def gradient_with_shard(parameter: Any, shard: Tensor) -> Tensor:
    if not is_dtensor(parameter):
        return shard
    from torch.distributed.tensor import DTensor

    spec = parameter._spec
    if shard.dtype != parameter.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
    # `from_local` would keep a view, which could not be told from one of the user's flat buffer.
    return DTensor(shard, spec, requires_grad=False)


def sharded_dimensions(tensor: Tensor) -> tuple[int, ...]:
    """Those of its mesh along which the ranks hold different parts."""
    spec = spec_of(tensor)
    return tuple(
        at for at, each in enumerate(spec.placements if spec else ()) if not each.is_replicate()
    )


def describe_shard(tensor: Tensor) -> str:
    spec = spec_of(tensor)
    return "".join(
        f" (shard {spec.mesh.get_local_rank(at)} of {spec.mesh.size(at)} by {spec.placements[at]})"
        for at in sharded_dimensions(tensor)
        if spec.mesh.size(at) > 1
    )


def unwrap(parameter: Any) -> torch.nn.Parameter:
    """Its shard as a plain parameter, with the attribute that DDP gives that."""
    shard = torch.nn.Parameter(parameter._local_tensor, parameter.requires_grad)
    vars(shard)["_st_info"] = parameter._spec
    return shard


def view_as_dtensor(shard: Tensor) -> Tensor:
    """The reverse of `unwrap`. Gradients flow through the result to the shard."""
    from torch.distributed.tensor import DTensor

    spec = spec_of(shard)
    with torch.inference_mode(False), torch.enable_grad():
        whole = DTensor.from_local(
            shard, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
        )
    if node := whole.grad_fn:
        # Autograd runs its oldest nodes last, so no bucket would be ready before backward ended.
        node._set_sequence_nr(2**63 - 1)  # type: ignore[attr-defined]
    return whole
