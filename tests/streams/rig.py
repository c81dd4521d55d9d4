"""A model on a card whose layers run on several streams, beside its twin on the CPU."""

import copy
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from emulator.counters import assert_no_faults
from flexreduce import FlexDDP
from gpu.devices import CARDS
from support.oracle import assert_gradients, mean_gradients, run_step

DEPTH = 6


@cache
def stream(number):
    return torch.cuda.Stream()


def card(offset):
    """The rank's own card, or one after it."""
    return torch.device("cuda", (torch.cuda.current_device() + offset) % CARDS)


def move(tensor, device):
    """A blocking copy to a card would make the host wait, which orders all that comes after it."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def on_stream(number):
    """Forks from the current stream, and joins it again unless the body raises."""
    outer = torch.cuda.current_stream()
    stream(number).wait_stream(outer)
    with torch.cuda.stream(stream(number)):
        yield outer
    outer.wait_stream(stream(number))


def reuse_free_memory():
    """Overwrites what each side stream has freed, which is a race if another still reads it."""
    for number in range(1, 9):
        with torch.cuda.stream(stream(number)):
            torch._foreach_zero_([torch.empty(64, device="cuda") for _ in range(40)])


class Stack(nn.Module):
    def __init__(self, words=0):
        super().__init__()
        self.table = nn.Embedding(words, 8, dtype=torch.float64) if words else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(8, 8, dtype=torch.float64) for _ in range(DEPTH))
        self.streams, self.dtype = None, torch.float64

    def look_up(self, number, words):
        if not self.streams:
            return self.table(words)
        with on_stream(number) as outer:
            output = self.table(move(words, self.table.weight.device))
            output.record_stream(outer)
        return output

    def compute(self, layer, x):
        operands = (each.to(self.dtype) for each in (x, layer.weight, layer.bias))
        return nn.functional.linear(*operands).to(x.dtype).tanh()

    def run_layer(self, index, x):
        layer = self.layers[index]
        x = move(x, layer.weight.device)
        if not self.streams:
            return self.compute(layer, x)
        with on_stream(self.streams[index]) as outer:
            x.record_stream(stream(self.streams[index]))
            output = self.compute(layer, x)
            output.record_stream(outer)
        return output

    def forward(self, path=range(DEPTH), checkpointed=(), in_backward=None, x=None, is_tied=False):
        x = torch.randn(4, 8, dtype=torch.float64) if x is None else x
        for index in path:
            if index in checkpointed:
                x = checkpoint(
                    self.run_layer, index, x, use_reentrant=True, preserve_rng_state=False
                )
            else:
                x = self.run_layer(index, x)
            if index == 0 and in_backward:
                x.register_hook(lambda _: in_backward(self))
        return (x @ self.table.weight.T if is_tied else x).square().sum()


class Rig:
    """With `streams`, each layer runs on its own, and its accumulators are made there."""

    def __init__(self, rank, world, streams=None, places=None, words=0, **options):
        self.rank, self.world = rank, world
        torch.set_default_device(None)
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        torch.manual_seed(0)  # An earlier rig leaves each rank with a seed of its own.
        self.twin = Stack(words)
        self.raw = copy.deepcopy(self.twin)
        self.place(places or [card(0)] * DEPTH)
        self.raw.streams, self.accumulators = streams, []
        for layer, number in zip(self.raw.layers, streams or (), strict=False):
            with on_stream(number):
                edges = map(torch.autograd.graph.get_gradient_edge, layer.parameters())
                self.accumulators += edges
        self.model = FlexDDP(self.raw, **{"bucket_cap_mb": 0.0012, **options})

    def place(self, places):
        self.raw.table.to(places[0])
        for layer, place in zip(self.raw.layers, places, strict=True):
            layer.to(place)

    def run(self, step_of, step):
        run_step(step_of, self.model, self.raw, self.rank, step)

    def gradients(self):
        """Copies, made on the current stream as an optimizer would read them."""
        return [None if each.grad is None else each.grad.clone() for each in self.raw.parameters()]

    def check_steps(self, step_of, count=5, tolerance=None):
        """The host reads nothing until the last step has been launched, so that it orders none."""
        seen = []
        for step in range(count):
            self.run(step_of, step)
            seen.append(self.gradients())
            self.raw.zero_grad()
            reuse_free_memory()
        assert_no_faults()
        holder = copy.deepcopy(self.twin)
        for step, gradients in enumerate(seen):
            for parameter, gradient in zip(holder.parameters(), gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.cpu()
            expected = mean_gradients(step_of, self.twin, range(self.world), step)
            assert_gradients(holder, expected, tolerance)
