"""Steps whose time is planted. The delays are long beside the real work, and beside any noise."""

import time

import torch
from torch import nn

from flexreduce import fully_shard

PHASES = ["before forward", "in forward", "in backward"]
DELAY = 0.05


class Planted(nn.Module):
    """`spend` lets the seconds pass: on the host, or on a device's stream."""

    def __init__(self, has_buffers=False, spend=time.sleep):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        if has_buffers:
            self.register_buffer("scale", torch.ones(8))
        self.spend = spend

    def forward(self, forward_seconds=0, backward_seconds=0):
        x = self.layers[0](torch.ones(2, 8))
        self.spend(forward_seconds)
        if x.requires_grad:
            x.register_hook(lambda _: self.spend(backward_seconds))
        return self.layers[2](self.layers[1](x)).sum()  # No rank uses the last layer.


def sharded(module, **options):
    for layer in module.layers:
        fully_shard(layer, **options)
    return fully_shard(module, **options)


def step(model, phase=None, seconds=DELAY, spend=time.sleep, before_forward=lambda: None):
    """It loses that long in the given phase, if there is one."""
    before, forward, backward = (seconds * (phase == each) for each in PHASES)
    spend(before)
    before_forward()
    model(forward, backward).backward()
    model.zero_grad()


def assert_blames(found, rank, phase, seconds=DELAY):
    assert (found.slowest_rank, found.slowest_phase) == (rank, phase), found
    assert f"rank {rank} on {found.slowest_host}" in str(found) and phase in str(found)
    assert 0.7 * seconds < found.slowest_extra_seconds < 2 * seconds, found
    assert found.waiting_seconds > 0.6 * seconds * (1 - 1 / len(found.ranks)), found
    # On a busy machine even these few bytes may take longer to send than the delay lasts.
    is_worst = found.slowest_extra_seconds >= found.communication_seconds
    assert (f"rank {rank}" in found.advice) == is_worst, found
