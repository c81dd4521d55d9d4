"""``python -m flexreduce doctor``: what is installed, and whether a real round works."""

import os
import platform
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import flexreduce
from flexreduce import _self_check
from flexreduce._build import BuildError, build, cache, toolchain
from flexreduce._cluster import Place, launched_place

_TIMEOUT = timedelta(minutes=5)  # Another node may still be compiling.


def _describe_cuda() -> str:
    if torch.version.cuda is None:
        return "none: this torch is built without it"
    return f"{torch.version.cuda}, {torch.cuda.device_count()} devices"


def _facts() -> Iterator[tuple[str, object]]:
    compiler = toolchain.find_compiler()
    yield "flexreduce", flexreduce.__version__
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    yield "compiler", f"{compiler.version} at {compiler.command[0]}" if compiler else "none"
    yield "CUDA", _describe_cuda()
    yield "cache", cache.home_cache()
    yield "build", build()
    _self_check.admit_torch()
    yield "self-check", _self_check.find_broken_fact() or "passed"


def _choose_device(place: Place) -> torch.device:
    """Every rank needs a GPU of its own, or all use the CPU."""
    count = torch.cuda.device_count()
    # SLURM and Kubernetes may show each rank only its own GPU, and do not count a host's ranks.
    if count == 0 or count < (place.local_world_size or 1):
        return torch.device("cpu")
    return torch.device("cuda", place.local_rank % count)


def init_process_group() -> torch.device:
    place = launched_place()
    assert place is not None
    device = _choose_device(place)
    how: dict[str, Any] = {"rank": place.rank, "world_size": place.world_size, "timeout": _TIMEOUT}
    if device.type == "cpu":
        dist.init_process_group("gloo", **how)
    else:
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, **how)
    return device


class _OneWeightEach(nn.Module):
    """Rank r uses weight r % 2 with a gradient of r + 1, and no rank uses the third."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(1000, dtype=torch.float64) for _ in range(3))

    def forward(self, rank: int) -> torch.Tensor:
        return self.weights[rank % 2].sum() * (rank + 1)  # type: ignore[no-any-return]


def _check_round() -> bool:
    device = init_process_group()
    rank, world = dist.get_rank(), dist.get_world_size()
    model = flexreduce.FlexDDP(_OneWeightEach().to(device))
    model(rank).backward()
    is_exact = True
    for index, weight in enumerate(model.parameters()):
        total = sum(peer + 1 for peer in range(world) if peer % 2 == index)
        if total and weight.grad is not None:
            is_exact &= torch.allclose(weight.grad, torch.full_like(weight, total / world))
        else:
            is_exact &= not total and weight.grad is None
    stats = model.stats()
    sys.stdout.write(
        f"rank {rank} of {world} on {socket.gethostname()}: round {'ok' if is_exact else 'WRONG'} "
        f"({device}, {dist.get_backend()}, {stats.transport}, {stats.kernels} kernels, "
        f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores)\n"
    )
    dist.barrier()
    dist.destroy_process_group()
    return is_exact


def _find_first_rank(place: Place) -> bool:
    """mpirun and srun do not say where the ranks are to meet."""
    os.environ.setdefault("MASTER_PORT", "29500")
    if place.world_size in (1, place.local_world_size):
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    if "MASTER_ADDR" not in os.environ:
        print(
            f"rank {place.rank} of {place.world_size} cannot check a round without the address of "
            "rank 0's host. Give it to every rank, as with mpirun -x MASTER_ADDR=host.",
            file=sys.stderr,
        )
    return "MASTER_ADDR" in os.environ


def examine() -> int:
    """Returns the exit status."""
    place = launched_place()
    try:
        for label, value in _facts():
            if not place or place.local_rank == 0:
                print(f"{label:11}{value}", flush=True)
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    if place:
        return 0 if _find_first_rank(place) and _check_round() else 1
    print("To check a real round: torchrun --standalone --nproc-per-node 2 -m flexreduce doctor")
    return 0
