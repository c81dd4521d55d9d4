"""A model on the test device whose layers run on several streams, beside its twin on the CPU."""

import copy
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP
from support.build import load_extension
from support.oracle import assert_gradients, mean_gradients, run_step

DEPTH = 6


@cache
def device():
    """Installing a device is for good, so only a forked rank may call this."""
    torch.utils.rename_privateuse1_backend("sim")
    facts = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # FSDP2 manages its streams through these.
        Stream=lambda priority=0: torch.Stream("sim"),
        Event=lambda: torch.Event("sim"),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        stream=lambda stream: stream,
    )
    torch._register_device_module("sim", facts)
    sim = load_extension("sim_device", Path(__file__).with_name("module.cpp"))
    dist.Backend.register_backend(
        "simccl", lambda *how: sim.backend(dist.ProcessGroupGloo(*how)), devices="sim"
    )
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    return sim


@contextmanager
def on_stream(stream):
    """Forks from the first device's current stream, and joins it again unless the body raises."""
    sim = device()
    outer = sim.switch_to(stream)
    sim.follow(stream, outer)
    try:
        yield outer
    finally:
        sim.switch_to(outer)
    sim.follow(outer, stream)


class Stack(nn.Module):
    def __init__(self, words=0):
        super().__init__()
        self.table = nn.Embedding(words, 8, dtype=torch.float64) if words else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(8, 8, dtype=torch.float64) for _ in range(DEPTH))
        self.streams = None

    def look_up(self, stream, words):
        if not self.streams:
            return self.table(words)
        with on_stream(stream) as outer:
            output = self.table(words.to(self.table.weight.device))
            device().record_stream(output, outer)
        return output

    def run_layer(self, index, x):
        layer = self.layers[index]
        x = x.to(layer.weight.device)
        if not self.streams:
            return layer(x).tanh()
        with on_stream(self.streams[index]) as outer:
            device().record_stream(x, self.streams[index])
            output = layer(x).tanh()
            device().record_stream(output, outer)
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

    def __init__(self, rank, world, streams=None, places=("sim:0",) * DEPTH, words=0, **options):
        self.sim, self.rank, self.world = device(), rank, world
        torch.manual_seed(0)  # An earlier rig leaves each rank with a seed of its own.
        self.twin = Stack(words)
        self.raw = copy.deepcopy(self.twin)
        self.place(places)
        self.raw.streams, self.accumulators = streams, []
        for layer, stream in zip(self.raw.layers, streams or (), strict=False):
            with on_stream(stream):
                edges = map(torch.autograd.graph.get_gradient_edge, layer.parameters())
                self.accumulators += edges
        group = dist.new_group(backend="sim:simccl")
        self.model = FlexDDP(self.raw, process_group=group, **{"bucket_cap_mb": 0.0012, **options})

    def place(self, places):
        self.raw.table.to(places[0])
        for layer, place in zip(self.raw.layers, places, strict=True):
            layer.to(place)

    def run(self, step_of, step):
        run_step(step_of, self.model, self.raw, self.rank, step)

    def gradients(self):
        """Read on the current stream, as an optimizer would."""
        seen = copy.deepcopy(self.twin)
        for ours, theirs in zip(seen.parameters(), self.raw.parameters(), strict=True):
            ours.grad = None if theirs.grad is None else self.sim.inspect(theirs.grad)
        return seen

    def check_steps(self, step_of, count=5, tolerance=None):
        for step in range(count):
            expected = mean_gradients(step_of, self.twin, range(self.world), step)
            self.run(step_of, step)
            assert_gradients(self.gradients(), expected, tolerance)
            self.raw.zero_grad()
            self.check_order()

    def check_order(self):
        assert not self.sim.races(), f"RACE: {self.sim.races()}"
