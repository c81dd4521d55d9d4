"""A joinable that is not a wrapper, and has a collective in each step as ZeRO has."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook


class StepCounter(Joinable, JoinHook):
    """Counts the steps of all ranks together."""

    join_device = torch.device("cpu")
    join_process_group = None

    def __init__(self):
        super().__init__()
        self.join_process_group = dist.group.WORLD
        self.total = 0

    def step(self, own=1):
        if own:
            Join.notify_join_context(self)
        count = torch.full((7,), own)
        dist.all_reduce(count)
        self.total += count[0].item()

    def join_hook(self, **_):
        return self

    def main_hook(self):
        self.step(0)
