"""Times rivals against each other on one workload."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import rivals
from benchmarks.rivals import Rival
from benchmarks.workloads import Step, Workload

WARM_UP_STEPS = 4
FINALISTS = 3


@dataclass(frozen=True)
class Plan:
    first_step: Step
    steps: int
    screening_steps: int
    is_one_host: bool
    link_gbit: float | None
    progress: Callable[[str], None]


@dataclass(frozen=True)
class Result:
    """Times are in milliseconds."""

    title: str
    baseline: str
    bare_step: float
    baseline_step: float
    flexddp_step: float
    baseline_overhead: float
    flexddp_overhead: float
    ratio: float
    ratio_interval: tuple[float, float]
    target: float | None
    floor: float
    used_megabytes: float
    transport: str


def interleave(
    contenders: Sequence[Rival], workload: Workload, first: Step, steps: int, warm_up: int
) -> list[list[float]]:
    """Each rival's milliseconds on the slowest rank, step by step, in a shuffled order."""
    times = torch.zeros(len(contenders), warm_up + steps, dtype=torch.float64)
    gc.collect()
    gc.disable()
    for number in range(warm_up + steps):
        step = replace(first, number=number)
        for at in random.Random(number).sample(range(len(contenders)), len(contenders)):
            times[at, number] = 1000 * contenders[at].time_step(workload, step)
    gc.enable()
    slowest = times[:, warm_up:].contiguous().to(first.device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def overhead(times: Sequence[float], bare: Sequence[float]) -> float:
    return statistics.median(own - alone for own, alone in zip(times, bare, strict=True))


def _ratio_interval(*series: Sequence[float]) -> tuple[float, float]:
    """A 90% bootstrap interval, from the steps of FlexDDP, the baseline and no wrapper."""
    dice, steps, ratios = random.Random(0), list(zip(*series, strict=True)), []
    for _ in range(400):
        ours, theirs, bare = zip(*dice.choices(steps, k=len(steps)), strict=True)
        ratios.append(overhead(ours, bare) / max(overhead(theirs, bare), 1e-9))
    cuts = statistics.quantiles(ratios, n=20)
    return cuts[0], cuts[-1]


def best_natives(module: nn.Module, workload: Workload, plan: Plan) -> list[Rival]:
    """Tries every setting briefly, a few at a time to bound memory, and builds the best anew."""
    settings = rivals.native_settings(workload)
    bare, scores = rivals.bare(module), []
    first = replace(plan.first_step, is_light=True)
    at_once = 2 if workload.is_large else 8
    for start in range(0, len(settings), at_once):
        plan.progress(f"{workload.title}: trying native setting {start + 1} of {len(settings)}")
        batch = [bare, *(rivals.native(module, each) for each in settings[start : start + at_once])]
        alone, *times = interleave(batch, workload, first, plan.screening_steps, warm_up=3)
        scores += [overhead(own, alone) for own in times]
        del batch
    ranked = sorted(range(len(settings)), key=scores.__getitem__)
    count = FINALISTS - workload.is_large
    return [rivals.native(module, settings[at]) for at in ranked[:count]]


def _flat_gradient(model: nn.Module) -> Tensor:
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([grad.flatten() for grad in grads])


def check_agreement(bare: Rival, contenders: Sequence[Rival]) -> None:
    """After one and the same step, each rival must hold the mean of the unwrapped gradients."""
    expected = _flat_gradient(bare.model) / dist.get_world_size()
    dist.all_reduce(expected)
    for rival in contenders:
        error = ((_flat_gradient(rival.model) - expected).norm() / expected.norm()).item()
        if not error < (1e-4 if expected.is_cpu else 1e-2):  # GPU kernels are not deterministic.
            raise AssertionError(f"{rival.name} has wrong gradients: relative error {error:.1e}")


def _floor(used_bytes: float, plan: Plan) -> float:
    """The time to move the gradients that some rank had: over the wire, or once through memory."""
    world, device = dist.get_world_size(), plan.first_step.device
    if plan.link_gbit:
        return 1000 * 2 * (world - 1) / world * used_bytes * 8 / (plan.link_gbit * 1e9)
    # Buffers take turns, so that none is found in cache.
    buffers = torch.ones(8, max(1, int(used_bytes) // 4), device=device).unbind()
    times = []
    for source, target in zip(buffers[:4], buffers[4:], strict=True):
        dist.all_reduce(torch.zeros(1, device=device))
        started = time.perf_counter()
        if plan.is_one_host and device.type == "cpu":
            target.copy_(source)
        else:  # With no known link speed, the group's own speed on one flat tensor.
            dist.all_reduce(target)
        target[0].item()
        times.append(time.perf_counter() - started)
    return 1000 * min(times)


def measure(workload: Workload, plan: Plan) -> Result:
    torch.manual_seed(0)
    module = workload.build().to(plan.first_step.device)
    baselines = best_natives(module, workload, plan) or [rivals.flat(module)]
    bare, ours = rivals.bare(module), rivals.flexible(module)
    steps = max(3, plan.steps // 4) if workload.is_large else plan.steps
    plan.progress(f"{workload.title}: timing {steps} steps")
    contenders = [bare, ours, *baselines]
    alone, flexible, *others = interleave(
        contenders, workload, plan.first_step, steps, WARM_UP_STEPS
    )
    check_agreement(bare, contenders[1:])
    best = min(range(len(others)), key=lambda at: overhead(others[at], alone))
    stats = ours.model.stats()
    used_bytes = (stats.total.bytes_sent + stats.total.bytes_repaired) / stats.rounds
    has_target = stats.transport == "shared_memory" or plan.link_gbit == 1
    return Result(
        title=workload.title,
        baseline=baselines[best].name,
        bare_step=statistics.median(alone),
        baseline_step=statistics.median(others[best]),
        flexddp_step=statistics.median(flexible),
        baseline_overhead=overhead(others[best], alone),
        flexddp_overhead=overhead(flexible, alone),
        ratio=overhead(flexible, alone) / overhead(others[best], alone),
        ratio_interval=_ratio_interval(flexible, others[best], alone),
        target=workload.targets[not plan.is_one_host] if has_target else None,
        floor=_floor(used_bytes, plan),
        used_megabytes=used_bytes / 1e6,
        transport=stats.transport,
    )
