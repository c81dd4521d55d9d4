"""Buffers, when ranks run different forwards."""

import copy
from functools import partial
from typing import Any

import torch

from combinations.steps import (
    Rank,
    Stack,
    batch,
    gathered,
    plain,
    scenario,
    train,
    train_or_skip,
    two_wrappers,
    uneven,
)


def require_same_buffers(rank: Rank, model: Any) -> None:
    """After a plain step, the next forward must bring rank 0's buffers."""
    train(rank, model)
    with torch.no_grad():
        model.eval()(batch(rank.index))
    values = gathered([buffer.tolist() for buffer in model.train().buffers()])
    assert values[rank.index] == values[0], "the buffers differ from rank 0's"


def with_extra_forward(model: Any, index: int, who: int) -> None:
    """One rank also computes a metric, between its forward and its backward."""
    loss = model(batch(index)).square().sum()
    if index == who:
        with torch.no_grad():
            model(batch(index, 1))
    loss.backward()


@scenario()
def test_skipped_step_with_two_wrappers_and_buffers(rank: Rank) -> None:
    """Two wrappers have BatchNorm, and a rank calls `sync_gradients()` on each: exact."""
    model = two_wrappers(rank, buffers=True)
    train(rank, model)
    train_or_skip(rank, model, skipper=1)
    require_same_buffers(rank, model)


@scenario()
def test_buffers_after_deepcopy(rank: Rank) -> None:
    """All ranks copy the wrapper after one ran an extra forward: the copy trains exactly."""
    model = rank.wrap(Stack(buffers=True))
    train(rank, model, partial(with_extra_forward, who=0))
    twin = copy.deepcopy(model)
    train(rank, twin)
    require_same_buffers(rank, twin)


@scenario()
def test_buffers_after_join(rank: Rank) -> None:
    """After a `join()` block, ranks may again run different numbers of forwards: exact."""
    model = rank.wrap(Stack(buffers=True))
    with model.join():
        for active in uneven(rank, [1, 2]):
            train(rank, model, plain, active)
    train(rank, model, partial(with_extra_forward, who=0))
    require_same_buffers(rank, model)


@scenario()
def test_buffers_are_kept_from_a_rank_that_is_in_backward(rank: Rank) -> None:
    """One rank runs both forwards first, so the other's second forward finds it in backward."""

    def step(model, index):
        if index == 0:
            for number in range(2):
                model(batch(index, number)).square().sum().backward()
            return
        for loss in [model(batch(index, number)).square().sum() for number in range(2)]:
            loss.backward()

    model = rank.wrap(Stack(buffers=True))
    for _ in range(3):
        train(rank, model, step)
    require_same_buffers(rank, model)
