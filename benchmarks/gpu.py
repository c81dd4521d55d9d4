"""On one GPU: the pack against a device copy, and FlexDDP against native DDP's best flags.

    python -m benchmarks.gpu [RESULTS.json]

With one rank NCCL has nothing to send, so an overhead here is the wrapper's own cost. The file is
rewritten after each figure, so a run that is cut short keeps what it has measured.
"""

import gc
import importlib.util
import json
import random
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import rivals
from benchmarks.card_costs import device_seconds
from benchmarks.measuring import Plan, measure
from benchmarks.workloads import WORKLOADS, Step, Workload, small_layers
from flexreduce._build import load
from support.build import load_kernels

LEAST_BANDWIDTH_SHARE = 0.85  # Of our own kernels. ATen's have no target.
TOKENS = 4096
Figure = dict[str, Any]


def pack_bandwidth(device: torch.device, kernels: str) -> Figure:
    """About 250 MB in 120 tensors, which is more than a GPU's cache holds."""
    dice = random.Random(0)
    counts = [4 * dice.randrange(1, 1 << 18) for _ in range(120)]
    sources = [torch.randn(count, device=device) for count in counts]
    whole = torch.cat(sources)
    bucket = torch.empty_like(whole)
    choice = "aten" if kernels == "aten" else None
    pack = partial(load_kernels().pack, sources, list(bucket.split(counts)), 0.5, choice)
    pairs = [(device_seconds(partial(bucket.copy_, whole)), device_seconds(pack)) for _ in range(9)]
    share = statistics.median(copied / packed for copied, packed in pairs)
    rate = 2 * whole.nbytes / statistics.median(packed for _, packed in pairs) / 1e9
    return {
        "summary": f"Pack with {kernels} kernels: {rate:.0f} GB/s, {share:.0%} of a device copy's",
        "missed": kernels == "cuda" and share < LEAST_BANDWIDTH_SHARE,
        "share": share,
        "gigabytes_per_second": rate,
    }


def overhead(workload: Workload, first: Step, most_ratio: float | None = None) -> Figure:
    result = measure(workload, Plan(first, 100, 5, True, None, lambda _: None))
    low, high = result.ratio_interval
    return {
        "summary": f"{result.title}: a bare step of {result.bare_step:.2f} ms, overhead "
        f"{result.flexddp_overhead:.2f} ms against {result.baseline_overhead:.2f} ms "
        f"({result.baseline}), ratio {result.ratio:.2f} ({low:.2f} to {high:.2f})",
        "missed": most_ratio is not None and result.ratio > most_ratio,
        **asdict(result),
    }


def _peak_megabytes(
    wrap: Callable[[nn.Module], rivals.Rival], workload: Workload, first: Step
) -> float:
    module = workload.build()
    gc.collect()  # A wrapper is in a reference cycle, so the last rival may still hold its memory.
    before = torch.cuda.memory_allocated()
    rival = wrap(module.to(first.device))
    del module
    for number in range(8):
        if number == 4:
            torch.cuda.reset_peak_memory_stats()
        rival.time_step(workload, Step(number, 0, first.tokens, first.device))
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def peak_memory(workload: Workload, first: Step) -> Figure:
    _peak_megabytes(rivals.bare, workload, first)  # cuBLAS keeps what it allocates on first use.
    native = partial(rivals.native, settings={"gradient_as_bucket_view": True, "bucket_cap_mb": 25})
    theirs, ours = (_peak_megabytes(wrap, workload, first) for wrap in (native, rivals.flexible))
    return {
        "summary": f"{workload.title}: peak memory {ours:.0f} MB against {theirs:.0f} MB",
        "missed": False,
        "flexddp_megabytes": ours,
        "native_megabytes": theirs,
    }


def measurements(device: torch.device) -> Iterator[Callable[[], Figure]]:
    first = Step(0, 0, TOKENS, device)
    for kernels in dict.fromkeys([load().pack_kernels(device), "aten"]):
        yield partial(pack_bandwidth, device, kernels)
    yield partial(peak_memory, WORKLOADS["dense"], first)
    yield partial(overhead, small_layers(500), Step(0, 0, 32, device), most_ratio=0.5)
    real = ["bert", "resnet"] if importlib.util.find_spec("transformers") else []
    for name in ["dense", "drop", "tasks", "reentrant", *real]:
        yield partial(overhead, WORKLOADS[name], first)


def main(results: Path | None = None) -> bool:
    """Returns whether every target was met."""
    device = torch.device("cuda", 0)
    torch.set_float32_matmul_precision("high")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(machine, flush=True)
    measured = []
    for measurement in measurements(device):
        try:
            figure = measurement()
        except Exception:  # The other figures are still worth having.
            figure = {"summary": traceback.format_exc(), "missed": True}
        print(figure["summary"] + (": MISSED its target" if figure["missed"] else ""), flush=True)
        measured.append(figure)
        if results:
            results.write_text(json.dumps({"machine": machine, "figures": measured}, indent=1))
    dist.destroy_process_group()
    return not any(figure["missed"] for figure in measured)


if __name__ == "__main__":
    if torch.cuda.is_available():
        sys.exit(not main(*map(Path, sys.argv[1:2])))
    print("SKIPPED the GPU benchmark: needs a CUDA device")
