"""The ways to get a mean gradient, each on its own copy of the model."""

import copy
import inspect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads import Step, Workload
from flexreduce import FlexDDP

_MODES = {"static": [None, "static_graph", "find_unused_parameters"]}
_MODES["unused"] = ["find_unused_parameters"]


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass
class Rival:
    name: str
    model: nn.Module
    after_backward: Callable[[nn.Module], None] | None = None

    def time_step(self, workload: Workload, step: Step) -> float:
        torch.manual_seed(step.number * 100_003 + step.rank)
        dist.all_reduce(torch.zeros(1, device=step.device))
        _wait_for(step.device)
        started = time.perf_counter()
        self.model.zero_grad()
        workload.loss(self.model, step).backward()
        if self.after_backward:
            self.after_backward(self.model)
        _wait_for(step.device)
        return time.perf_counter() - started


@torch.no_grad()
def flat_all_reduce(model: nn.Module) -> None:
    """What people write when DDP fails them: fill in zeros, concatenate, reduce, and split."""
    parameters = list(model.parameters())
    flat = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    )
    dist.all_reduce(flat.div_(dist.get_world_size()))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)


def native_settings(workload: Workload) -> list[dict[str, Any]]:
    """Every combination of flags under which native DDP survives the workload."""
    has_batched = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
    views = [None, "gradient_as_bucket_view"]
    copies = [None, "batched_grad_copy"] if has_batched else [None]
    return [
        {**dict.fromkeys(filter(None, flags), True), "bucket_cap_mb": size}
        for *flags, size in itertools.product(
            _MODES.get(workload.graph, []), views, copies, [5, 25]
        )
    ]


def bare(module: nn.Module) -> Rival:
    return Rival("no wrapper", copy.deepcopy(module))


def flexible(module: nn.Module) -> Rival:
    return Rival("FlexDDP", FlexDDP(copy.deepcopy(module)))


def flat(module: nn.Module) -> Rival:
    return Rival("one flat all-reduce", copy.deepcopy(module), flat_all_reduce)


def native(module: nn.Module, settings: dict[str, Any]) -> Rival:
    name = ", ".join(key if value is True else f"{value} MB" for key, value in settings.items())
    return Rival(name, DistributedDataParallel(copy.deepcopy(module), **settings))
