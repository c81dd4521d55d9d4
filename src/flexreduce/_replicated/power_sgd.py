"""Makes torch's PowerSGD hooks safe on a graph that changes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_NOISE = 1e-12  # Far below any optimizer's epsilon, and its square is still a normal float32.


def guard(state: object, hook: Callable[..., Any]) -> Callable[..., Any]:
    """Any other hook is returned as it is."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    if not isinstance(state, PowerSGDState):
        return hook
    # Gloo runs the hook's callbacks on its own threads, where two buckets' collectives would race.
    waits_for_each_bucket = "nccl" not in dist.get_backend(state.process_group)

    def guarded(state: Any, bucket: dist.GradBucket) -> Any:
        if state.iter >= state.start_powerSGD_iter:
            # It divides by each matrix's norm, so an unused layer's zeros would be NaN for good.
            flat = bucket.buffer()
            dice = torch.Generator(flat.device).manual_seed(0)
            noise = torch.empty_like(flat).normal_(std=_NOISE, generator=dice)
            torch.where(flat == 0, noise, flat, out=flat)
        future = hook(state, bucket)
        if waits_for_each_bucket:
            future.wait()
        return future

    return guarded
