"""Seeded jobs of `accumulate`, with one or two models, each replicated or sharded."""

import copy
import os
import random
import re
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP, PeerBackwardError, accumulate, fully_shard
from sharded.oracle import device_mesh
from support.faults import our_warnings
from support.oracle import assert_gradients, gradients_of, mean_of

WIDTH, DEPTH, WORDS, STEPS = 4, 3, 50, 10
CAN_SHARD = torch.__version__ >= (2, 13)
BODIES = ["backward"] * 5 + ["twice", "skip", "forward only", "fresh zero", "no graph", "break"]
FAULTS = ["raise", "raise after backward", "raise in backward"]


class Model(nn.Module):
    def __init__(self, has_buffer):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.register_buffer("scale", torch.ones(()) if has_buffer else None)

    def forward(self, batch):
        x = self.table(torch.tensor(batch.words))
        for at in batch.layers:
            layer = self.layers[at]
            x = (checkpoint(layer, x, use_reentrant=True) if batch.checkpoints else layer(x)).tanh()
        return x.square().sum()


@dataclass
class MicroBatch:
    words: list[int]
    layers: list[int]
    checkpoints: bool
    models: list[int]
    body: str


def draw_model(dice, world, earlier):
    torch.manual_seed(dice.randrange(100))
    bare = Model(has_buffer=dice.random() < 0.3)
    raw = copy.deepcopy(bare)
    if earlier and isinstance(earlier[2], FlexDDP) and dice.random() < 0.4:
        bare.layers[1], raw.layers[1] = earlier[0].layers[0], earlier[1].layers[0]
    elif dice.random() < 0.4 and CAN_SHARD:
        mesh, reshards = device_mesh(dice.choice([None, None, 1, world])), dice.random() < 0.5
        for unit in (*raw.layers, raw):
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshards)
        return bare, raw, raw
    os.environ["FLEXREDUCE_SHM"] = dice.choice("001")
    model = FlexDDP(raw, bucket_cap_mb=0.0003, gradient_as_bucket_view=dice.random() < 0.8)
    if dice.random() < 0.2:
        model.register_comm_hook(None, allreduce_hook)
    return bare, raw, model


def draw_batch(dice, models, is_regular):
    if is_regular:
        return MicroBatch([dice.randrange(WORDS)], [0, 1, 2], False, [*range(models)], "backward")
    return MicroBatch(
        words=dice.choices(range(WORDS), k=dice.randint(1, 4)),
        layers=dice.choices(range(DEPTH), k=dice.randrange(4)),
        checkpoints=dice.random() < 0.2,
        models=dice.sample(range(models), dice.randint(1, models)),
        body=dice.choice(BODIES),
    )


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("scripted")


def run_loop(models, batches, is_bare):
    for batch in batches:
        if batch.body == "break":
            break
        if batch.body == "raise":
            run_out_of_memory()
        # The oracle runs in this process, where a constant loss would count for the real models.
        if batch.body == "skip" or (is_bare and batch.body in ("fresh zero", "no graph")):
            continue
        loss = sum(models[at](batch) for at in batch.models)
        if batch.body == "raise in backward":
            loss.register_hook(run_out_of_memory)
        if batch.body == "fresh zero":
            (torch.zeros((), requires_grad=True) / 2).backward()
        elif batch.body == "no graph":
            loss.detach().backward()
        elif batch.body != "forward only":
            loss.backward()
        if batch.body == "twice":
            for parameter in models[batch.models[0]].parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()  # As `nan_to_num` would replace it.
            models[batch.models[0]](batch).backward()
        if batch.body == "raise after backward":
            run_out_of_memory()


def expected_gradients(bares, everyones, divisor):
    copies = [copy.deepcopy(bares) for _ in everyones]
    for own, batches in zip(copies, everyones, strict=True):
        run_loop(own, batches, is_bare=True)
    return [mean_of([gradients_of(own[at]) for own in copies], divisor) for at in range(len(bares))]


def run_job(seed, rank, world):
    dice = random.Random(seed)
    drawn = [draw_model(dice, world, earlier=None)]
    if dice.random() < 0.4:
        drawn.append(draw_model(dice, world, drawn[0]))
    bares, raws, models = zip(*drawn, strict=True)
    regular_steps, kept = dice.choice([0, 5]), [{} for _ in models]
    for step in range(STEPS):
        uses_loop = dice.random() < 0.85
        is_regular = step < regular_steps or not uses_loop
        counts = [1 + uses_loop if is_regular else dice.randrange(4) for _ in range(world)]
        everyones = [[draw_batch(dice, len(models), is_regular) for _ in range(n)] for n in counts]
        weigh = dice.choice(
            [None, lambda batch: len(batch.words), lambda batch: torch.tensor([0.25])]
        )
        culprit = dice.randrange(world)
        fails = not is_regular and counts[culprit] and dice.random() < 0.15
        if fails:
            for batch in (batch for own in everyones for batch in own if batch.body == "break"):
                batch.body = "skip"  # After `break`, an error could be no more than a warning.
            dice.choice(everyones[culprit]).body = dice.choice(FAULTS)
        error = torch.OutOfMemoryError if rank == culprit else PeerBackwardError
        with pytest.raises(error) if fails else nullcontext():
            own = everyones[rank]
            run_loop(
                models, accumulate(models, iter(own), weight=weigh) if uses_loop else own, False
            )

        if not fails:
            weights = [float(weigh(b)) if weigh else 1 for own in everyones for b in own]
            new = expected_gradients(bares, everyones, sum(weights) if uses_loop else world)
            kept = [mean_of(pair, 1) for pair in zip(kept, new, strict=True)]
            for raw, expected in zip(raws, kept, strict=True):
                try:
                    assert_gradients(raw, expected)
                except AssertionError as wrong:
                    raise AssertionError(f"step {step}: {wrong}\n{everyones}") from None
        if fails or dice.random() < 0.75:
            set_to_none = bool(fails) or dice.random() < 0.7
            for raw in raws:
                raw.zero_grad(set_to_none)
            kept = [{} if set_to_none else {k: 0 * v for k, v in each.items()} for each in kept]


def train(seeds, rank, world):
    torch.set_default_dtype(torch.float64)
    for seed in seeds:
        try:
            with our_warnings() as warned:
                run_job(seed, rank, world)
            assert all(re.search("been cleared|no rank made|reads ahead", w) for w in warned), (
                warned
            )
        except BaseException as error:
            raise AssertionError(f"seed {seed}: {error}") from error
