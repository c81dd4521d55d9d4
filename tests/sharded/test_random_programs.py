"""Seeded random training programs. `SHARDED_SEEDS=0:500 make test-all` runs more of them."""

import os
import random
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard

from flexreduce import PeerBackwardError
from sharded import oracle
from sharded.models import Layer, Mixture, Stack
from support.cases import DEPTH, batch, direct, non_reentrant, reentrant
from support.marks import slow
from support.ranks import run_ranks

pytestmark = oracle.needs_support
SEEDS = range(*map(int, os.environ.get("SHARDED_SEEDS", "0:8").split(":")))
STEPS = 7


class Planted(Exception):
    pass


def draw_model(draw, world):
    has_experts = draw.random() < 0.3
    frozen = draw.sample(range(DEPTH), draw.choice([0, 0, 1, 2]))
    grouping = draw.choice(["layers", "layers", "nested", "some"])

    def build():
        model = Stack(Mixture if has_experts else partial(Layer, hidden=world * 2))
        for index in frozen:
            model.layers[index].requires_grad_(False)
        return model

    def units(model):
        if grouping == "nested":
            inner = [getattr(layer, "experts", None) or [layer.up] for layer in model.layers]
            return [*(unit for units in inner for unit in units), *model.layers, model.head]
        return list(model.layers)[:: 2 if grouping == "some" else 1]

    replicas = draw.choice([None, None, 1, world, *([2, 2] if world == 4 else [])])
    reshards = [True, True, False, None, *([2] if world == 4 and replicas is None else [])]
    options = {"reshard_after_forward": draw.choice(reshards)}
    if world != 3 and options["reshard_after_forward"] != 2 and draw.random() < 0.2:
        options["shard_placement_fn"] = lambda param: Shard(param.dim() - 1)
    model, bare = oracle.twins(build, units, oracle.device_mesh(replicas), **options)
    sharded = [layer for layer in model.layers if isinstance(layer, FSDPModule)]
    if draw.random() < 0.3:
        for at, layer in enumerate(sharded):
            layer.set_modules_to_forward_prefetch(sharded[at + 1 : at + 3])
            layer.set_modules_to_backward_prefetch(sharded[max(at - 2, 0) : at])
    return model, bare


def draw_order(draw):
    if draw.random() < 0.6:
        return [index for index in range(DEPTH) if draw.random() < 0.6]
    return draw.choices(range(DEPTH), k=draw.randrange(6))


def run_forward(draw, model):
    call = draw.choice([direct, direct, reentrant, non_reentrant])
    return model(batch(rows=2), draw_order(draw), call)


def fail_one_backward(model, rank, culprit, draw):
    def refuse(_):
        raise Planted

    def call(layer, x):
        if rank == culprit and layer is model.layers[depth]:
            x.register_hook(refuse)
        return layer(x)

    depth = draw.randrange(DEPTH)
    with suppress(Planted if rank == culprit else PeerBackwardError):
        oracle.backward(model(batch(rows=2), range(DEPTH), call))
        raise AssertionError("the failure went unnoticed")
    model.zero_grad()


def step_of(seed, world, steady_steps):
    """In a steady step, all ranks draw the same program as in the other steady steps."""

    def step(model, rank, number):
        is_sharded = isinstance(model, FSDPModule)
        is_steady = number in steady_steps
        shared = random.Random(f"{seed} {'steady' if is_steady else number}")
        keeps_habit = is_steady or random.Random(f"{seed} {number} {rank}").random() < 0.3
        own = random.Random(f"{seed} own" if keeps_habit else f"{seed} {number} {rank} own")
        if shared.random() < 0.1 and not is_steady:
            culprit, depth_draw = shared.randrange(world), random.Random(shared.random())
            if is_sharded:
                with torch.random.fork_rng():
                    fail_one_backward(model, rank, culprit, depth_draw)
        result = torch.zeros(())
        with torch.no_grad():
            for _ in range(own.choice([0, 0, 1, 2]) if number else 1):
                result = result + model(batch(), draw_order(own)).sum()
        if shared.random() < 0.3:
            oracle.meet(model)
        if is_sharded and random.Random(f"{seed} {number} diagnose").random() < 0.3:
            assert model.diagnose().steps >= (number > 1)
        if own.random() < 0.15:
            x = batch(rows=2).requires_grad_()
            result = result + torch.autograd.grad(model(x, draw_order(own)).sum(), x)[0].sum()
        oracle.set_sync(model, False)
        for _ in range(own.choice([0, 0, 1, 2])):
            oracle.backward(run_forward(own, model))
        if shared.random() < 0.2:
            model.zero_grad(set_to_none=shared.random() < 0.5)
        oracle.set_sync(model, True)
        backwards = shared.choice([1, 1, 2, 3])
        delays_all_reduce = shared.random() < 0.5
        for index in range(backwards):
            if is_sharded and delays_all_reduce:
                model.set_requires_all_reduce(index == backwards - 1)
            if own.random() < 0.15:
                oracle.skip_backward(model)
                continue
            outputs = [run_forward(own, model) for _ in range(own.choice([1, 1, 1, 2]))]
            result = result + oracle.backward(sum(outputs))
        return result

    return step


def run_program(seed, rank, world):
    draw = random.Random(seed)
    model, bare = draw_model(draw, world)
    steady_steps = draw.choice([(), (0, 1, 2, 4, 6), (1, 2, 3, 4)])
    oracle.compare(model, bare, step_of(seed, world, steady_steps), STEPS)
    dist.barrier()


@pytest.mark.parametrize("seed", [*SEEDS[:3], *map(slow, SEEDS[3:])])
def test_random_sharded_program(seed):
    run_ranks(partial(run_program, seed), world=2 + seed % 3, timeout=20)
