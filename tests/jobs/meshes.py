"""Seeded jobs with experts and tensor parallelism, replicated or sharded."""

import math
import os
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from flexreduce import PeerBackwardError, accumulate
from meshes.model import DEPTH, Batch, Subject, bare_model, expected_gradients, grid
from meshes.order import CollectiveLog
from support.faults import our_warnings
from support.oracle import set_gradients

STEPS = 10
ACTIONS = ["plain", "plain", "plain", "no_sync", "by hand", "fail", "two rounds", "accumulate"]
CAN_SHARD = torch.__version__ >= (2, 13)


def draw_subject(dice, world):
    divisors = [size for size in range(1, world + 1) if world % size == 0]
    tensor = dice.choice([1, 1, 2] if world % 2 == 0 else [1])
    splits = [size for size in divisors if world // tensor % size == 0]
    expert = dice.choice([*splits, *splits[1:]])
    bare = bare_model(experts=expert + dice.randrange(3))
    if dice.random() < 0.3 and CAN_SHARD:
        return Subject(expert, tensor, bare, True, reshard_after_forward=dice.random() < 0.6)
    options = dice.choice(
        [
            {},
            {"bucket_cap_mb": 0.0002},
            {"bucket_cap_mb": None},
            {"gradient_as_bucket_view": False},
            {"reduce_dtype": torch.float32},
            {"device_mesh": grid(expert, tensor).mesh["dp"]},
        ]
    )
    if dice.random() < 0.3:
        dice.choice(bare.layers).mixture.experts["0"].requires_grad_(False)
    return Subject(expert, tensor, bare, **options)


def draw_batches(dice, subject, usual):
    """One for each data-parallel rank."""
    size, together = subject.grid.size, subject.grid.tokens.size()
    batches = [replace(usual, seed=dice.randrange(1000)) for _ in range(size)]
    if dice.random() < 0.5:
        return batches

    def some(count):
        return tuple(at for at in range(count) if dice.random() < 0.6)

    mixtures = [some(DEPTH) if dice.random() < 0.5 else usual.mixtures for _ in range(size)]
    for rank in dice.sample(range(size), dice.randint(1, size)):
        denses = dice.choice([usual.denses, some(DEPTH), (*usual.denses, dice.randrange(DEPTH))])
        batches[rank] = replace(batches[rank], denses=denses, experts=some(subject.bare.count))
    return [replace(each, mixtures=mixtures[at // together]) for at, each in enumerate(batches)]


def without_sync(model):
    if not isinstance(model, FSDPModule):
        return model.no_sync()
    model.set_requires_gradient_sync(False)
    return nullcontext()


def fail_at_the_end(subject, batches, culprit):
    """By then the model has issued all of its collectives, so the ranks can go on."""

    def run_out_of_memory(_):
        raise torch.OutOfMemoryError("scripted")

    def add_hook(module, inputs, output):
        output.register_hook(run_out_of_memory)

    is_culprit = subject.grid.rank == culprit
    with subject.raw.stem.register_forward_hook(add_hook) if is_culprit else nullcontext():
        loss = subject.model(batches[subject.grid.rank])
    with pytest.raises(torch.OutOfMemoryError if is_culprit else PeerBackwardError):
        loss.backward()


def check_clipping(dice, subject, expected, tolerance):
    order, bare = dice.choice([2, 2, 1, math.inf]), subject.bare
    set_gradients(bare, expected)
    wanted = torch.nn.utils.clip_grad_norm_(bare.parameters(), 0.01, order)
    norm = subject.model.clip_grad_norm_(0.01, order)
    assert torch.allclose(norm, wanted, rtol=tolerance or 1e-9), f"the norm is {norm}, not {wanted}"
    clipped = {name: p.grad for name, p in bare.named_parameters() if p.grad is not None}
    subject.grid.assert_gradients(subject.raw, clipped, tolerance)


def weigh(batch):
    return 1 + batch.seed % 3


def run_job(seed, world):
    dice = random.Random(seed)
    subject = draw_subject(dice, world)
    model, rank = subject.model, subject.grid.rank
    is_sharded = isinstance(model, FSDPModule)
    is_narrow = not is_sharded and model._flex_options["reduce_dtype"]
    tolerance = 1e-4 if is_narrow else None
    # A sharded model does not see a send, so a rank that waits in one cannot serve its shards.
    has_ring = not is_sharded and dice.random() < 0.3
    usual = Batch(0, checkpoints=dice.choice([None, None, False, True]), has_ring=has_ring)
    log = CollectiveLog() if not is_sharded and dice.random() < 0.6 else nullcontext()
    steady_steps, zeros = dice.choice([0, 5]), {}
    for step in range(STEPS):
        steady = [replace(usual, seed=step + at) for at in range(subject.grid.size)]
        action = "plain" if step < steady_steps else dice.choice(ACTIONS)
        micro_batches = [
            steady if step < steady_steps else draw_batches(dice, subject, usual)
            for _ in range(1 if action in ("plain", "by hand", "fail") else 2)
        ]
        everyones, divisor = list(zip(*micro_batches, strict=True)), None
        with log:
            if action == "fail":
                fail_at_the_end(subject, micro_batches[0], dice.randrange(subject.grid.size))
                subject.raw.zero_grad()
                zeros = {}
                continue
            if action == "accumulate":
                counts = [dice.randrange(3) for _ in everyones]  # Partners need equally many.
                everyones = [
                    own[: counts[at // subject.grid.tokens.size()]]
                    for at, own in enumerate(everyones)
                ]
                loop = accumulate(model, everyones[rank], weight=weigh)
                for batch in loop:
                    model(batch).backward()
                divisor = sum(weigh(batch) for own in everyones for batch in own)
                assert loop.total_weight == divisor
            for batches in micro_batches if action != "accumulate" else ():
                syncs = action == "two rounds" or (
                    batches is micro_batches[-1] and action != "by hand"
                )
                with nullcontext() if syncs else without_sync(model):
                    model(batches[rank]).backward()
                if is_sharded:
                    model.set_requires_gradient_sync(True)
            if action == "by hand":
                model.sync_gradients()
        expected = zeros | expected_gradients(subject.bare, everyones, divisor)
        try:
            subject.grid.assert_gradients(subject.raw, expected, tolerance)
        except AssertionError as error:
            where = f"{type(model).__name__} on {subject.grid.mesh}, step {step} ({action})"
            raise AssertionError(f"{where}: {error}\n{micro_batches}") from None
        if expected and dice.random() < 0.3:
            check_clipping(dice, subject, expected, tolerance)
        set_to_none = dice.random() < 0.85
        subject.raw.zero_grad(set_to_none)
        zeros = {} if set_to_none else {name: 0 * each for name, each in expected.items()}
    if isinstance(log, CollectiveLog):
        log.assert_one_order()


def train(seeds, rank, world):
    os.environ["FLEXREDUCE_SHM"] = "0"  # Buckets in shared memory would be no collectives.
    for seed in seeds:
        try:
            with our_warnings() as warned:
                run_job(seed, world)
            assert not warned, warned
        except BaseException as error:
            raise AssertionError(f"seed {seed}: {error}") from error
