"""Whole training steps of full-size models on cards, against native DDP with its best flags.

    make benchmark-cards ARGS="--workloads dense tasks --ranks 4"

It measures real cards if there are any. Under tests/emulator/run with EMULATOR_LINK, it models
H100s. A step is forward under bf16 autocast, backward, clipping and fused AdamW on fp32 weights.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it lazily, and each rank would pay for that.
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

import flexreduce
from benchmarks import mesh_workloads
from benchmarks.card_workloads import WORKLOADS, Model, Workload
from emulator.counters import IS_EMULATED, count

WARM_UP_STEPS = 11  # Native DDP times its first ten steps, and waits for the device to do so.
TIMED_STEPS = 6 if IS_EMULATED else 30
COUNTERS = ("collectives", "bytes sent") if IS_EMULATED else ()
Figures = dict[str, float]


def native(model: Model, work: Workload, **options: Any) -> nn.Module:
    options |= {"gradient_as_bucket_view": True}
    return DistributedDataParallel(
        model, find_unused_parameters=work.has_unused_parameters, **options
    )


def sharded(library: Any, model: Model, _: Workload) -> nn.Module:
    for unit in (*model.layers, *model.heads, model):
        library.fully_shard(unit, reshard_after_forward=False)
    return model


RIVALS: dict[str, Callable[[Model, Workload], nn.Module]] = {
    "alone": lambda model, _: model,
    "ddp": native,
    "ddp-large": partial(native, bucket_cap_mb=200),
    "flex": lambda model, _: flexreduce.FlexDDP(model),
    # A loop takes its micro-batches from `accumulate`, and the others turn sync off by hand.
    "flex-loop": lambda model, _: flexreduce.FlexDDP(model),
    "fsdp2": partial(sharded, fsdp),  # It hangs where the ranks' graphs differ.
    "flex-sharded": partial(sharded, flexreduce),
    "sharded-loop": partial(sharded, flexreduce),
}
NATIVE = ("ddp", "ddp-large")


@contextlib.contextmanager
def without_sync(model: Any) -> Iterator[None]:
    if isinstance(model, fsdp.FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield


def train(work: Workload, rival: str, rank: int) -> Figures:
    with torch.device("cuda"):
        is_on_mesh = work.experts or work.tensor_parallel > 1
        model = (mesh_workloads.RIVALS if is_on_mesh else RIVALS)[rival](Model(work), work)
    clip = getattr(
        model, "clip_grad_norm_", partial(nn.utils.clip_grad_norm_, [*model.parameters()])
    )
    # A fused step takes either DTensors or plain tensors.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, fused=True)
    rank //= work.tensor_parallel
    words = [work.words(rank, step).cuda() for step in range(WARM_UP_STEPS + TIMED_STEPS)]

    def run_micro_batch(step: int) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(words[step], *work.layers_and_task(rank, step))
        loss.backward()

    def run_step(step: int) -> None:
        if rival.endswith("-loop"):
            for _ in flexreduce.accumulate(
                model, range(work.micro_batches), weight=lambda _: work.tokens
            ):
                run_micro_batch(step)
        else:
            for left in reversed(range(work.micro_batches)):
                with without_sync(model) if left else contextlib.nullcontext():
                    run_micro_batch(step)
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()

    for step in range(WARM_UP_STEPS):
        run_step(step)
    dist.barrier()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before = {name: count(name) for name in COUNTERS}
    start.record()
    for step in range(WARM_UP_STEPS, len(words)):
        run_step(step)
    torch.cuda.synchronize()  # So that work that is left on other streams counts too.
    end.record()
    end.synchronize()
    return {
        "ms": start.elapsed_time(end) / TIMED_STEPS,
        "peak bytes": torch.cuda.max_memory_allocated(),
        **{name: (count(name) - was) / TIMED_STEPS for name, was in before.items()},
    }


def run_rank(work: Workload, rival: str, rank: int, ranks: int, folder: str) -> None:
    torch.cuda.set_device(rank)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    Path(folder, f"{rank}.json").write_text(json.dumps(train(work, rival, rank)))
    dist.barrier()
    torch.cuda.synchronize()
    os._exit(0)


def measure(work: Workload, rival: str, ranks: int) -> Figures:
    """Each rival gets new processes, since two would not fit. A figure is the worst rank's."""
    with tempfile.TemporaryDirectory() as folder:
        start = partial(multiprocessing.get_context("fork").Process, target=run_rank, daemon=True)
        processes = [start(args=(work, rival, rank, ranks, folder)) for rank in range(ranks)]
        for process in processes:
            process.start()
        while not any(process.exitcode for process in processes) and (
            running := [process.sentinel for process in processes if process.is_alive()]
        ):
            wait(running)
        if any(process.exitcode for process in processes):
            raise SystemExit(f"{rival} failed")
        everyones = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {name: max(each[name] for each in everyones) for name in everyones[0]}


def report(workload: str, runs: dict[str, list[Figures]]) -> None:
    times = {rival: [run["ms"] for run in own] for rival, own in runs.items()}
    natives = [statistics.median(times[rival]) for rival in NATIVE if rival in times]
    for rival, (figures, *_) in runs.items():
        median = statistics.median(times[rival])
        line = f"{workload:18} {rival:13} {median:7.2f} ms"
        if len(times[rival]) > 1:
            line += f" ({min(times[rival]):.2f} to {max(times[rival]):.2f})"
        if natives:
            line += f"  {median / min(natives):.3f} of native"
        line += f"  {figures['peak bytes'] / 1e9:5.1f} GB peak"
        if COUNTERS:
            line += f"  {figures['bytes sent'] / 1e9:.2f} GB in {figures['collectives']:.0f} calls"
        print(line, flush=True)


def main() -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Any other check breaks CUDA after a fork.
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rivals", nargs="+", choices=RIVALS, default=["alone", *NATIVE, "flex"])
    add("--ranks", type=int, default=torch.cuda.device_count())
    add("--runs", type=int, default=1 if IS_EMULATED else 3, help="in which the rivals take turns")
    arguments = parser.parse_args()
    if not 0 < arguments.ranks <= torch.cuda.device_count():
        parser.error(f"each rank needs a card, and there are {torch.cuda.device_count()}")
    if IS_EMULATED and "EMULATOR_LINK" not in os.environ:
        parser.error("set EMULATOR_LINK, without which the emulator models no time")
    method = f"MODELLED, on {os.environ['EMULATOR_LINK']}" if IS_EMULATED else "measured"
    print(f"{arguments.ranks} ranks, torch {torch.__version__}, {method}", flush=True)
    for workload in arguments.workloads:
        runs: dict[str, list[Figures]] = {rival: [] for rival in arguments.rivals}
        for rival in arguments.rivals * arguments.runs:
            runs[rival].append(measure(WORKLOADS[workload], rival, arguments.ranks))
        report(workload, runs)


if __name__ == "__main__":
    main()
