"""Seeded jobs in which sharded models meet each other, a FlexDDP and the rest of a script.

A job has a few *parts*, each of which is sharded, frozen and sharded, or replicated. Every rank
chains those that it has drawn, in an order of its own.
"""

import copy
import gc
import os
import random
import threading
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from flexreduce import FlexDDP, PeerBackwardError, fully_shard
from sharded import oracle
from sharded.models import Layer, Stack
from support import cases
from support.oracle import (
    TINY_BUCKETS,
    assert_gradients,
    gradients_of,
    mean_of,
    run_step,
    set_gradients,
)

STEPS = 6
LINE_UPS = [
    ["sharded"],
    ["sharded", "sharded"],
    ["sharded", "replicated"],
    ["sharded", "replicated", "sharded"],
    ["frozen", "replicated"],
]
UNITS = {
    "layers": lambda part: [*part.layers, part.outer],
    "lists": lambda part: [list(part.layers[:2]), part.layers[3], [part.head, part.outer]],
    "list around all": lambda part: [*part.layers, [part.stem, part.outer]],
}


class Planted(Exception):
    pass


class Part(Stack):
    """The caller applies `outer`, and may take a loss from inside the last layer that ran."""

    def __init__(self, has_buffers):
        super().__init__(partial(Layer, hidden=12))
        self.outer = nn.Linear(cases.WIDTH, cases.WIDTH)
        if has_buffers:
            self.register_buffer("unused", torch.ones(1))

    def forward(self, x, order, call, activations):
        def note(module, inputs, output):
            if output.requires_grad and torch._C._current_graph_task_id() == -1:
                activations.append(output)

        hooks = [self.layers[index].up.register_forward_hook(note) for index in order[-1:]]
        try:
            return super().forward(x, order, call).tanh()
        finally:
            for hook in hooks:
                hook.remove()


def build(dice, kinds, has_buffers, world):
    torch.manual_seed(0)
    bare = nn.ModuleList(Part(has_buffers).requires_grad_(kind != "frozen") for kind in kinds)
    raw, mesh = copy.deepcopy(bare), oracle.device_mesh(dice.choice([None, None, 1, world]))
    models = []
    for kind, part in zip(kinds, raw, strict=True):
        reshard, units = dice.choice([True, False, None]), UNITS[dice.choice(list(UNITS))]
        for unit in [*units(part), part] if kind != "replicated" else ():
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
        models.append(FlexDDP(part, **TINY_BUCKETS) if kind == "replicated" else part)
    return models, raw, bare


def unrelated_backward():
    torch.ones(2, requires_grad=True, device="cpu").square().sum().backward()


@contextmanager
def backward_on_another_thread():
    """It is under way for as long as the block is."""
    has_begun, may_end = threading.Event(), threading.Event()
    other = torch.ones(2, requires_grad=True, device="cpu") * 2
    other.register_hook(lambda _: (has_begun.set(), may_end.wait(), None)[-1])
    thread = threading.Thread(target=other.sum().backward, daemon=True)
    thread.start()
    has_begun.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def backward_in_a_loader_worker():
    """A worker is a fork. torch refuses a backward there once autograd has started a thread."""
    if torch.get_default_device().type != "cpu" or torch.version.cuda:
        return
    if (child := os.fork()) == 0:
        unrelated_backward()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def penalty(kind, part, rank):
    """A local one has one weight on all ranks, since each rank sees only its own shard."""
    weight = part.layers[1].up.weight
    if kind == "local":
        return (weight.to_local() if isinstance(weight, DTensor) else weight).square().sum()
    total = weight.square().sum() if kind == "sum" else weight
    whole = total.full_tensor() if isinstance(total, DTensor) else total
    return (1 + rank) * whole.sin().sum()


def fail(_):
    raise Planted


class Step:
    def __init__(self, seed, number, kinds, has_buffers, world, is_steady):
        self.kinds, self.has_buffers = kinds, has_buffers
        self.own_seed = lambda rank: f"{seed} steady" if is_steady else f"{seed} {number} {rank}"
        dice = random.Random(f"{seed} {'steady' if is_steady else number} shared")
        trains_first = kinds[0] == "sharded"
        penalties = [None, None, None, "local", "sum", "whole"]
        self.penalty = dice.choice(penalties) if trains_first else None
        self.has_chunks = trains_first and dice.random() < 0.25
        may_fail = not is_steady and not self.has_chunks and self.penalty in (None, "local")
        self.culprit = dice.randrange(world) if may_fail and dice.random() < 0.2 else None

    def choose_parts(self, dice):
        order = dice.sample(range(len(self.kinds)), len(self.kinds))
        # A wrapper's first forward after a round broadcasts its buffers, with all ranks.
        needed = [at for at in order if self.kinds[at] == "replicated" and self.has_buffers]
        needed += [0] if self.penalty else []
        return [at for at in order if at in needed or dice.random() < 0.8]

    def forward(self, dice, models, parts):
        x, extra = cases.batch(rows=4).requires_grad_(), 0
        first = x
        wants_slope = dice.random() < 0.15
        calls = [cases.direct] * 3 + ([] if wants_slope else [cases.reentrant, cases.non_reentrant])
        for at in parts:
            order = [index for index in range(cases.DEPTH) if dice.random() < 0.7]
            call, activations = dice.choice(calls), []
            x = models[at](x, order, call, activations)
            if dice.random() < 0.2 and call is cases.direct:
                extra = extra + sum(each.square().mean() for each in activations)
            if self.kinds[at] != "replicated" and dice.random() < 0.4:
                x = torch.cat([models[at].outer(each) for each in x.chunk(dice.randint(1, 3))])
        if wants_slope:
            extra = extra + torch.autograd.grad(x.sum(), first, create_graph=True)[0].square().sum()
        return first, x, extra

    def backward_of_chunks(self, dice, part):
        """Each has a backward of its own through the head, and only the last one reduces."""
        chunks = cases.batch(rows=6).chunk(dice.randint(1, 3))
        for chunk in chunks:
            if isinstance(part, FSDPModule):
                part.outer.set_requires_gradient_sync(chunk is chunks[-1])
            oracle.backward(part.outer(chunk))

    def __call__(self, models, raw, rank, number, culprit=None):
        is_real = isinstance(raw[0], FSDPModule)
        dice = random.Random(self.own_seed(rank))
        parts, aside = self.choose_parts(dice), dice.choice([None] * 4 + ["thread", "worker"])
        if rank == culprit:
            parts = list(range(len(models)))
        if self.has_chunks:
            self.backward_of_chunks(dice, raw[0])
        extra = penalty(self.penalty, raw[0], rank) if self.penalty else 0
        if parts:
            first, x, more = self.forward(dice, models, parts)
            if rank == culprit:
                # A FlexDDP alone takes a failure before its first hook for a skipped backward.
                dice.choice([first, x if self.kinds[0] == "sharded" else first]).register_hook(fail)
            if is_real and aside == "worker":
                backward_in_a_loader_worker()
            with backward_on_another_thread() if is_real and aside == "thread" else nullcontext():
                (cases.mse(x) + extra + more).backward()
        if not is_real:
            return
        trained = [at for at in parts if self.kinds[at] != "frozen"]
        skipped = [] if trained else [0]  # Any one sharded model stands for all.
        skipped += [at for at, kind in enumerate(self.kinds) if kind == "replicated"]
        for at in (at for at in skipped if at not in parts):
            models[at].sync_gradients()


def gradients_of_replay(step, bare, rank, number):
    """A step changes nothing but gradients, so the replays share a model, which saves a copy."""
    bare.zero_grad()
    run_step(step, bare, bare, rank, number)
    return gradients_of(bare)


def live_once(seed, rank, world):
    dice = random.Random(seed)
    kinds, has_buffers = dice.choice(LINE_UPS), dice.random() < 0.3
    models, raw, bare = build(dice, kinds, has_buffers, world)
    steady_steps = dice.choice([(), (0, 1, 2, 4), (1, 2, 3)])
    optimizers = [
        torch.optim.SGD(each.parameters(), lr=0.01, foreach=False) for each in (raw, bare)
    ]
    shards = dict(raw.named_parameters())
    with torch.no_grad():  # Every rank takes part in the first forward on a mesh.
        models[0](cases.batch(), [], cases.direct, [])
    for number in range(STEPS):
        step = Step(seed, number, kinds, has_buffers, world, number in steady_steps)
        if step.culprit is not None:
            with suppress(Planted if rank == step.culprit else PeerBackwardError):
                run_step(partial(step, culprit=step.culprit), models, raw, rank, number)
                raise AssertionError(f"step {number}: the failure went unnoticed")
            optimizers[0].zero_grad()
        expected = mean_of([gradients_of_replay(step, bare, at, number) for at in range(world)])
        run_step(step, models, raw, rank, number)
        assert_gradients(shards, expected)
        set_gradients(bare, expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()


def make_group_again(rank, world):
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    backend = dist.get_backend()
    dist.destroy_process_group()
    _clear_sharding_prop_cache()  # DTensor would give results the meshes of the old groups.
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=40)
    )


def train(seeds, rank, world):
    torch.set_default_dtype(torch.float64)
    for seed in seeds:
        os.environ["FLEXREDUCE_SHM"] = str(seed % 2)
        try:
            live_once(seed, rank, world)
            if seed % 7 == 0:
                make_group_again(rank, world)
                live_once(f"{seed} again", rank, world)
        except Exception as error:
            raise AssertionError(f"the job with seed {seed} failed") from error
        gc.collect()
