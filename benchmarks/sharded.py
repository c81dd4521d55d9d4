"""Times flexreduce.fully_shard against torch's own, and measures their memory.

    benchmarks/two_hosts.sh python -m benchmarks.sharded
    torchrun --standalone --nproc-per-node 4 -m benchmarks.sharded --only memory

It also runs under multi-node torchrun, and uses GPUs if there is one for each rank.
"""

import argparse
import copy
import ctypes
import gc
import os
import random
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import flexreduce
from benchmarks import rivals
from benchmarks.measuring import WARM_UP_STEPS, interleave
from benchmarks.rivals import Rival
from benchmarks.workloads import WIDTH, WORKLOADS, Blocks, Step, Workload
from flexreduce._doctor import init_process_group
from flexreduce._torch.fsdp_gloo import AllToAllReduceScatter

TIME_TARGETS = {"dense": 1.05, "drop": 0.8, "tasks": 0.4}
TINY_UNITS = 32
M_MMAP_THRESHOLD = -3  # Of glibc's mallopt.


class RunsEveryBlock(Blocks):
    """FSDP2's usual way out: a block that is not on the path runs too, and counts for nothing."""

    def forward(self, x: Tensor, path: Sequence[int], reentrant: bool | None) -> Tensor:
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = block(x) if index in path else x + 0 * block(x)
        return self.head(x)


def sharded(module: nn.Module, shard: Callable[..., nn.Module], device: torch.device) -> nn.Module:
    model, mesh = copy.deepcopy(module), init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in [*model.blocks, model]:
        shard(unit, mesh=mesh)
    return model


def ours(module: nn.Module, device: torch.device) -> Rival:
    return Rival("flexreduce", sharded(module, flexreduce.fully_shard, device))


def native(module: nn.Module, device: torch.device, setting: str = "default") -> Rival:
    module = copy.deepcopy(module)
    module.__class__ = RunsEveryBlock
    model = sharded(module, fsdp.fully_shard, device)
    for at, block in enumerate(model.blocks):
        if setting == "forward prefetch":
            block.set_modules_to_forward_prefetch(list(model.blocks[at + 1 : at + 2]))
        if setting == "all-to-all":
            block.set_custom_reduce_scatter(AllToAllReduceScatter())
    return Rival(setting, model)


def check_agreement(contenders: Sequence[Rival]) -> None:
    """After one and the same step, each must hold the mean of the first one's local gradients."""

    def flat(model: nn.Module) -> Tensor:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        return torch.cat(
            [(g.full_tensor() if isinstance(g, DTensor) else g).flatten() for g in grads]
        )

    expected = flat(contenders[0].model) / dist.get_world_size()
    dist.all_reduce(expected)
    for rival in contenders[1:]:
        error = ((flat(rival.model) - expected).norm() / expected.norm()).item()
        if not error < (1e-4 if expected.is_cpu else 1e-2):
            raise AssertionError(f"{rival.name} has wrong gradients: relative error {error:.1e}")


def ratio(mine: Sequence[float], theirs: Sequence[float]) -> str:
    """Of the total times, since steps differ in their graph. With a 90% bootstrap interval."""
    dice, steps = random.Random(0), list(zip(mine, theirs, strict=True))
    samples = [zip(*dice.choices(steps, k=len(steps)), strict=True) for _ in range(400)]
    cuts = statistics.quantiles([sum(a) / sum(b) for a, b in samples], n=20)
    return f"{sum(mine) / sum(theirs):.2f} ({cuts[0]:.2f} to {cuts[-1]:.2f})"


def step_times(name: str, first: Step, steps: int) -> str:
    workload, device = WORKLOADS[name], first.device
    torch.manual_seed(0)
    module = workload.build().to(device)
    # On Gloo, the last shows how much of a gain is the reduce-scatter's, which NCCL would not have.
    settings = ["default", "forward prefetch", *(["all-to-all"] if device.type == "cpu" else [])]
    natives = [native(module, device, setting) for setting in settings]
    contenders = [rivals.bare(module), ours(module, device), *natives]
    _, mine, *theirs = interleave(contenders, workload, first, steps, WARM_UP_STEPS)
    check_agreement(contenders)
    best = min(range(2), key=lambda at: sum(theirs[at]))
    text = (
        f"{workload.title}: {statistics.mean(mine):.0f} ms against "
        f"{statistics.mean(theirs[best]):.0f} ms ({settings[best]}), ratio "
        f"{ratio(mine, theirs[best])}, target {TIME_TARGETS[name]}"
    )
    for extra in theirs[2:]:
        text += f"; against FSDP2 with our reduce-scatter {ratio(mine, extra)}"
    return text


def cost_per_unit(first: Step, steps: int) -> str:
    """With almost nothing to compute or send, a step is the host's own work."""
    module, device = Blocks(0), first.device
    module.stem = module.head = nn.Identity()
    module.blocks.extend(nn.LayerNorm(WIDTH) for _ in range(TINY_UNITS + 1))
    lines = []
    for title, is_steady in [("replaying a recording", True), ("asking before each", False)]:

        def loss(model: nn.Module, step: Step, is_steady: bool = is_steady) -> Tensor:
            skipped = TINY_UNITS if is_steady else 1 + step.number % TINY_UNITS
            path = [index for index in range(TINY_UNITS + 1) if index != skipped]
            return model(torch.randn(1, WIDTH, device=device), path, None).square().mean()

        theirs = sharded(module.to(device), fsdp.fully_shard, device)
        for block in theirs.blocks if device.type == "cpu" else ():
            block.set_custom_reduce_scatter(AllToAllReduceScatter())
        contenders = [ours(module, device), Rival("FSDP2", theirs)]
        workload = Workload(title, lambda: module, loss, "static")
        times = interleave(contenders, workload, first, 10 * steps, WARM_UP_STEPS)
        mine, other = (statistics.median(each) / TINY_UNITS for each in times)
        lines.append(
            f"{TINY_UNITS} tiny units, {title}: {mine:.2f} ms for each against {other:.2f} ms, "
            f"ratio {ratio(*times)}"
        )
    return "\n".join(lines)


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _held_bytes(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    moments = (value for state in optimizer.state.values() for value in state.values())
    tensors = [*model.parameters(), *(p.grad for p in model.parameters()), *moments]
    storages = ((t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def memory_of(build: Callable[[], Rival], workload: Workload, first: Step) -> tuple[float, float]:
    """Megabytes on the rank that needs most: the peak of a step, and what stays between steps."""
    is_cpu = first.device.type == "cpu"
    gc.collect()
    if is_cpu:
        ctypes.CDLL(None).malloc_trim(0)
    before = _resident_bytes("VmRSS") if is_cpu else torch.cuda.memory_allocated()
    rival = build()
    optimizer = torch.optim.AdamW(rival.model.parameters())
    for number in range(6):
        if number == 3:
            gc.collect()
            reset_resident = partial(Path("/proc/self/clear_refs").write_text, "5")
            (reset_resident if is_cpu else torch.cuda.reset_peak_memory_stats)()
        rival.time_step(workload, replace(first, number=number))
        optimizer.step()
    peak = _resident_bytes("VmHWM") if is_cpu else torch.cuda.max_memory_allocated()
    both = torch.tensor([peak - before, _held_bytes(rival.model, optimizer)], device=first.device)
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return tuple((both / 1e6).tolist())


def memory(first: Step) -> str:
    # Each tensor then has pages of its own, which go back to the system when it is freed.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16384)
    workload = WORKLOADS["dense"]
    module = workload.build().to(first.device)
    builds = [partial(kind, module, first.device) for kind in (ours, native)]
    for build in builds:  # The first use of each loads code, and makes threads and buffers.
        memory_of(build, workload, first)
    (my_peak, my_held), (their_peak, _) = (memory_of(build, workload, first) for build in builds)
    _, replicated = memory_of(partial(rivals.flexible, module), workload, first)
    return (
        f"Peak memory: {my_peak:.0f} MB against FSDP2's {their_peak:.0f} MB, ratio "
        f"{my_peak / their_peak:.2f}, target 1.05\n"
        f"Parameters, gradients and AdamW's state: {my_held:.0f} MB against FlexDDP's "
        f"{replicated:.0f} MB, ratio {my_held / replicated:.2f}, target 0.35 at 4 ranks"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {name: partial(step_times, name) for name in TIME_TARGETS}
    # Memory comes last, since it slows the allocator down.
    parts |= {"tiny": cost_per_unit, "memory": lambda first, steps: memory(first)}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tokens", type=int, default=256, help="per rank and step")
    parser.add_argument("--steps", type=int, default=12, help="timed steps")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view")
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    device = init_process_group()
    first = Step(0, dist.get_rank(), arguments.tokens, device)
    for part in (part for part in parts if part in arguments.only):
        text = parts[part](first, arguments.steps)
        if dist.get_rank() == 0:
            print(text, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
