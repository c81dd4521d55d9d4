"""On one GPU: the pack's bandwidth against a device copy, and the reducer against native DDP's.

python -m benchmarks.gpu
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.measuring import Plan, measure
from benchmarks.workloads import Step, small_layers
from flexreduce._build import load

LEAST_BANDWIDTH_SHARE = 0.85
MOST_OVERHEAD_RATIO = 0.5


def _seconds(call: Callable[[], object], result: torch.Tensor) -> float:
    result[0].item()
    started = time.perf_counter()
    for _ in range(20):
        call()
    result[0].item()
    return time.perf_counter() - started


def bandwidth_share(device: torch.device) -> float:
    """About 250 MB in 120 tensors, which is more than a GPU's cache holds."""
    dice = random.Random(0)
    counts = [4 * dice.randrange(1, 1 << 18) for _ in range(120)]
    sources = [torch.randn(count, device=device) for count in counts]
    whole = torch.cat(sources)
    bucket = torch.empty_like(whole)
    slots, pack = list(bucket.split(counts)), load()._kernels.pack
    return statistics.median(
        _seconds(lambda: bucket.copy_(whole), bucket)
        / _seconds(lambda: pack(sources, slots, 0.5), bucket)
        for _ in range(9)
    )


def meets_targets(device: torch.device) -> bool:
    share = bandwidth_share(device)
    kernels = load().pack_kernels(device)
    print(f"Pack ({kernels}): {share:.0%} of copy bandwidth, target {LEAST_BANDWIDTH_SHARE:.0%}")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    result = measure(small_layers(500), Plan(Step(0, 0, 32, device), 60, 5, True, None, print))
    dist.destroy_process_group()
    print(
        f"1,000 tensors at one rank: overhead {result.flexddp_overhead:.2f} ms against "
        f"{result.baseline_overhead:.2f} ms ({result.baseline}), ratio {result.ratio:.2f}, "
        f"target {MOST_OVERHEAD_RATIO:.2f}"
    )
    return share >= LEAST_BANDWIDTH_SHARE and result.ratio <= MOST_OVERHEAD_RATIO


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
        sys.exit(not meets_targets(torch.device("cuda", 0)))
    print("SKIPPED the GPU benchmark: needs a CUDA device")
