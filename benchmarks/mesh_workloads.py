"""Spreads the models of `benchmarks.step_time` over experts or tensor parallelism, for each rival.

Routing is even and known to the host, so no rival waits for the device to learn its split sizes.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from benchmarks.card_workloads import Model, Workload
from flexreduce import FlexDDP
from flexreduce._replicated.plain_shards import unwrap_dtensors


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, result = group, x.new_empty(x.shape)
        dist.all_to_all_single(result, x.contiguous(), group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllToAll.apply(grad, ctx.group), None


class Experts(nn.Module):
    """This rank's experts of one layer."""

    def __init__(self, work: Workload, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.work, self.group, self.steps = work, group, itertools.count()
        self.count = work.experts // work.expert_parallel
        shapes = [(work.hidden, work.width)] * 2 + [(work.width, work.hidden)]
        if work.stacks_experts:
            self.weights = nn.ParameterList(torch.empty(self.count, *each) for each in shapes)
        else:
            self.weights = nn.ParameterList(torch.empty(each) for each in self.count * shapes)

    def forward(self, x: Tensor) -> Tensor:
        busy = range(self.count)
        if self.work.idle_experts:
            busy = busy[next(self.steps) % 2 :: 2]
        weights = list(self.weights)
        if self.work.stacks_experts:
            weights = [
                each for three in zip(*map(Tensor.unbind, weights), strict=True) for each in three
            ]
        tokens = AllToAll.apply(x.bfloat16().repeat(2, 1), self.group)
        results = []
        for expert, own in zip(busy, tokens.chunk(len(busy)), strict=True):
            gate, up, down = weights[3 * expert : 3 * expert + 3]
            hidden = functional.silu(functional.linear(own, gate)) * functional.linear(own, up)
            results.append(functional.linear(hidden, down))
        first, second = AllToAll.apply(torch.cat(results), self.group).chunk(2)
        return first + second


def spread(model: Model, work: Workload) -> DeviceMesh:
    """Returns the mesh, on which the ranks along "replicas" hold the same experts or shards."""
    parts = work.expert_parallel * work.tensor_parallel
    shape = dist.get_world_size() // parts, parts
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicas", "parts"))
    for layer in model.layers:
        if work.experts:
            del layer.gate, layer.up, layer.down
            layer.experts = Experts(work, mesh.get_group("parts"))
            vars(layer)["feed_forward"] = layer.experts
        else:
            plan = dict.fromkeys(["query", "key", "value", "gate", "up"], ColwiseParallel())
            parallelize_module(
                layer, mesh["parts"], plan | dict.fromkeys(["out", "down"], RowwiseParallel())
            )
    return mesh


def flexible(model: Model, work: Workload) -> nn.Module:
    replicas = spread(model, work).get_group("replicas")
    if work.experts:
        return FlexDDP(model, expert_groups={layer.experts: replicas for layer in model.layers})
    return FlexDDP(model, process_group=replicas)


class Caller(nn.ModuleList):
    """Lets a second DDP own the experts, and see the whole model's forward."""

    def forward(self, model: nn.Module, *inputs: Any) -> Tensor:
        return model(*inputs)


class Glued(nn.Module):
    """Native DDP, with what it needs on a mesh. Without `options`, no gradient is averaged.

    It is spared the experts' further division, which a careful user can fold into something else.
    DDP's own `device_mesh=` gets no gradient before the end of backward, so it has our unwrapping.
    """

    def __init__(self, model: Model, work: Workload, **options: Any) -> None:
        super().__init__()
        self.mesh, self.model, self.run = spread(model, work), model, model
        unwrap_dtensors(model)
        named = dict(model.named_parameters())
        parts = [n for n, each in named.items() if ".experts." in n or hasattr(each, "_st_info")]
        self.parts = [named.pop(name) for name in parts]
        self.whole = list(named.values())
        if not options:
            return
        wrap, replicas = (
            partial(DistributedDataParallel, **options),
            self.mesh.get_group("replicas"),
        )
        if not work.experts:
            self.run = wrap(model, process_group=replicas)
            return
        model._ddp_params_and_buffers_to_ignore = parts
        experts = Caller(layer.experts for layer in model.layers)
        second = wrap(
            experts, process_group=replicas, find_unused_parameters=work.has_unused_parameters
        )
        del self.run
        self.run = partial(second, wrap(model))

    def forward(self, *inputs: Any) -> Tensor:
        return self.run(*inputs)

    def clip_grad_norm_(self, max_norm: float) -> None:
        whole, parts = (
            nn.utils.get_total_norm([p.grad for p in each if p.grad is not None]).square()
            for each in (self.whole, self.parts)
        )
        dist.all_reduce(parts, group=self.mesh.get_group("parts"))
        nn.utils.clip_grads_with_norm_(self.whole + self.parts, max_norm, (whole + parts).sqrt())


RIVALS: dict[str, Callable[[Model, Workload], nn.Module]] = {
    "alone": Glued,
    "ddp": partial(Glued, gradient_as_bucket_view=True),
    "ddp-large": partial(Glued, gradient_as_bucket_view=True, bucket_cap_mb=200),
    "flex": flexible,
}
