"""Peak memory, and cost per tensor, against native DDP with bucket views, on 2 CPU ranks.

    python -m benchmarks.scaling

Memory cannot be told apart within a process, so each rival gets processes of its own.
"""

import gc
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # DDP imports it lazily, which would count against the first wrapper.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import rivals
from benchmarks.measuring import interleave, overhead
from benchmarks.workloads import WORKLOADS, Step, Workload, small_layers
from flexreduce import FlexDDP
from flexreduce._build import load

WORLD = 2
CPU = torch.device("cpu")


def _proportional_megabytes(pid: int | None) -> float:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:  # It has just ended.
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def _peak_in_ranks(body: Callable[[], None], pause: float) -> float:
    """Runs `body` on every rank, and returns the greatest sum of their PSS, sampled with pauses."""

    def main(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
        body()
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        context, peak = multiprocessing.get_context("fork"), 0.0
        ranks = [context.Process(target=main, args=(rank,)) for rank in range(WORLD)]
        for process in ranks:
            process.start()
        while any(process.is_alive() for process in ranks):
            peak = max(peak, sum(_proportional_megabytes(process.pid) for process in ranks))
            time.sleep(pause)
    assert not any(process.exitcode for process in ranks)
    return peak


def _native(workload: Workload) -> Callable[[nn.Module], nn.Module]:
    flags: dict[str, Any] = {"find_unused_parameters": workload.graph == "unused"}
    return partial(DistributedDataParallel, gradient_as_bucket_view=True, **flags)


def _peak(workload: Workload, wrap: Callable[[nn.Module], nn.Module]) -> float:
    def train() -> None:
        rival = rivals.Rival("", wrap(workload.build()))
        for number in range(20):
            rival.time_step(workload, Step(number, dist.get_rank(), 32, CPU))

    return _peak_in_ranks(train, pause=0.002)


def _seconds_to_wrap(workload: Workload, wrap: Callable[[nn.Module], nn.Module]) -> float:
    module = workload.build()
    gc.collect()
    dist.barrier()
    started = time.perf_counter()
    wrapper = wrap(module)  # noqa: F841  Its deletion is not to be timed.
    return time.perf_counter() - started


def _print_times() -> None:
    for tensors in (1000, 10_000):
        workload = small_layers(tensors // 2)
        wraps = [
            [_seconds_to_wrap(workload, wrap) for wrap in (_native(workload), FlexDDP)]
            for _ in range(5)
        ]
        module, settings = workload.build(), {"gradient_as_bucket_view": True, "bucket_cap_mb": 25}
        contenders = [rivals.bare(module), rivals.native(module, settings), rivals.flexible(module)]
        bare, *others = interleave(contenders, workload, Step(0, dist.get_rank(), 32, CPU), 60, 4)
        cells = [f"{1000 * overhead(times, bare) / tensors:.1f} µs" for times in others]
        cells += [f"{1000 * statistics.median(each):.0f} ms" for each in zip(*wraps, strict=True)]
        if dist.get_rank() == 0:
            print(f"| {tensors:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", message="flexreduce: no rank has had a gradient")
    torch.set_num_threads(1)
    load()
    print("| Peak PSS in MB, both ranks | No wrapper | Native | FlexDDP | Ratio |")
    print("|---" * 5 + "|")
    workloads = [WORKLOADS[name] for name in ("dense", "drop", "tasks")]
    for workload in [*workloads, small_layers(500), small_layers(5000)]:
        bare, native, ours = (
            _peak(workload, each) for each in (lambda m: m, _native(workload), FlexDDP)
        )
        cells = f"{bare:.0f} | {native:.0f} | {ours:.0f} | {ours / native:.2f}"
        print(f"| {workload.title} | {cells} |", flush=True)
    print("\n| Tensors | Overhead per tensor, native | FlexDDP | Time to wrap, native | FlexDDP |")
    print("|---" * 5 + "|", flush=True)
    _peak_in_ranks(_print_times, pause=2)


if __name__ == "__main__":
    main()
