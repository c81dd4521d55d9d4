"""Seeded random programs, different on each rank, with long steady phases that one rank breaks."""

import random
from functools import partial

import pytest
import torch

from flexreduce import FlexDDP
from support.cases import (
    DEPTH,
    Case,
    Net,
    Scripted,
    batch,
    direct,
    mse,
    no_sync,
    non_reentrant,
    reentrant,
)
from support.hard_cases import Replay, sync_by_hand
from support.marks import slow
from support.oracle import check_case, with_lazy_buckets

STEPS = 36
PHASE = 12
HEADS = 3


def nested(layer, x):
    return reentrant(lambda inner: reentrant(layer, layer(inner)), x)


RUNNERS = [direct, direct, reentrant, reentrant, non_reentrant, Replay.apply, nested]


def random_loss(dice, model, raw):
    path = [(dice.randrange(DEPTH), dice.choice(RUNNERS)) for _ in range(dice.randrange(6))]
    uses_stem, head = dice.random() < 0.8, dice.randrange(HEADS)
    hidden = []

    def body(net, x):
        hidden.append(net.stem(x) if uses_stem else 2 * x)
        for index, run in path:
            hidden.append(hidden[-1] + run(net.layers[index], hidden[-1]))
        return {"logits": net.heads[head](hidden[-1]), "dropped": net.heads[0](hidden[0])}

    output = model(batch().requires_grad_(), body)["logits"]
    kind = dice.choice(["output", "output", "hidden", "outside"])
    if kind == "hidden":  # With the head's bias, since a backward must touch the model somewhere.
        return mse(hidden[dice.randrange(len(hidden))]) + mse(raw.heads[head].bias)
    return mse(raw.heads[dice.randrange(HEADS)](output) if kind == "outside" else output)


def dice_for(seed, rank, step):
    """A phase is chaotic, or repeats one program until some rank breaks it near the end."""
    phase = random.Random(f"{seed} {step // PHASE}")
    is_chaotic, is_shared = phase.random() < 0.3, phase.random() < 0.5
    breaks = step % PHASE == phase.randrange(8, PHASE) and rank == phase.randrange(2)
    if is_chaotic or breaks:
        return random.Random(f"{seed} step {step} {rank}")
    return random.Random(f"{seed} phase {step // PHASE} {0 if is_shared else rank}")


def random_step(seed, model, raw, rank, step):
    dice = dice_for(seed, rank, step)
    for _ in range(dice.choice([0, 0, 0, 1, 2])):
        with no_sync(model, raw):
            random_loss(dice, model, raw).backward()
    loss = sum(random_loss(dice, model, raw) for _ in range(dice.choice([1, 1, 2])))
    if dice.random() < 0.2:
        with torch.no_grad():
            model(batch(), Net.forward)
    if dice.random() < 0.1:
        sync_by_hand(model, raw)
    else:
        loss.backward()
    if getattr(model, "should_finalize_after_backward", False):
        model.finalize_backward()


def freeze_by_phase(seed, net, step):
    dice = random.Random(f"{seed} frozen {step // PHASE}")
    for layer in net.layers:
        layer.requires_grad_(dice.random() < 0.8)


def random_case(seed):
    return Case(
        f"seed {seed}",
        partial(Scripted, heads=HEADS),
        partial(random_step, seed),
        before_step=partial(freeze_by_phase, seed),
        set_to_none=seed % 5 != 0,
    )


def finalize_manually(model):
    model.require_manual_backward_finalization = hasattr(model, "finalize_backward")


@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 12))])
def test_random_programs_are_exact(seed, transport):
    check_case(
        random_case(seed),
        world=2 + seed % 3,
        steps=STEPS,
        prepare=finalize_manually if seed % 4 == 1 else None,
        wrapper=with_lazy_buckets if seed % 2 else FlexDDP,
    )
