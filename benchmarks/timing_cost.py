"""What timing a step for `diagnose()` costs: `python -m benchmarks.timing_cost`.

The cost is far below the noise of a step, so it cannot be found as a difference of two runs. This
times the calls themselves instead, from Python, which is dearer than from the C++ that makes most.
"""

import statistics
import timeit
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from flexreduce import FlexDDP, fully_shard
from flexreduce._build import load
from flexreduce.sharded._backward_pass import count_gradient_bytes
from flexreduce.sharded._module import Job
from flexreduce.sharded._runner import Blocked

LAYERS = 8
WAITS_IN_A_ROUND = 4  # For the buffers, the plan, the close and one collective of the user's.


def microseconds(call: Callable[[], object], number: int) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=number, repeat=15)) / number


def wait() -> None:
    with Blocked():
        pass


def calls_of_a_step(waits: int) -> Callable[[], None]:
    timer, phases = load().StepTimer(torch.device("cpu")), load().StepPhase

    def calls() -> None:
        timer.begin_forward(False)
        timer.enter(phases.BACKWARD)
        for _ in range(waits):
            wait()
        timer.end_step(1, 0, 0)
        timer.enter(phases.BEFORE_FORWARD)

    return calls


def print_row(name: str, step: float, cost: float) -> None:
    print(f"| {name} | {step / 1000:.2f} ms | {cost:.0f} µs | {cost / step:.2%} |", flush=True)


def measure(width: int, is_sharded: bool) -> None:
    model: nn.Module = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    if is_sharded:
        for module in [*model.children(), model]:
            fully_shard(module)
    else:
        model = FlexDDP(model)

    def step() -> None:
        model(torch.ones(32, width)).sum().backward()
        model.zero_grad()

    step_time, waits, counting_bytes = microseconds(step, 20), WAITS_IN_A_ROUND, 0.0
    if is_sharded:
        with mock.patch.object(
            Blocked, "__enter__", autospec=True, side_effect=Blocked.__enter__
        ) as spy:
            step()
        (models,), waits = Job.working_models(), spy.call_count
        roots, reduced = [fully_shard.state(model).owner.model], models.negotiator.runner.reduced
        counting_bytes = microseconds(lambda: count_gradient_bytes(roots, reduced), 200)
    cost = microseconds(calls_of_a_step(waits), 200) + counting_bytes
    print_row(f"{'fully_shard' if is_sharded else 'FlexDDP'}, width {width}", step_time, cost)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(f"| {LAYERS} linear layers, one rank | Step | Timing it | Share |\n|---|---|---|---|")
    for is_sharded in (False, True):
        for width in (16, 512):
            measure(width, is_sharded)


if __name__ == "__main__":
    main()
