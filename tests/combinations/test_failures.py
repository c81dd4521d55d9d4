"""A backward that raises, with Join or with several wrappers."""

from typing import Any

import torch
import torch.distributed as dist

from combinations.steps import (
    OUT_OF_MEMORY,
    Rank,
    Stack,
    Step,
    batch,
    fail,
    fails_halfway,
    inserted,
    plain,
    require_exact,
    scenario,
    train,
    two_wrappers,
)


@scenario(world=3)
def test_failed_backward_while_a_rank_has_joined(rank: Rank) -> None:
    """An active rank runs out of memory: the active ranks retry, and the joined one goes along."""
    model = rank.wrap(Stack())
    with model.join():
        train(rank, model)
        if rank.index > 0:
            fail(rank, model, 1, fails_halfway)
            train(rank, model, plain, [1, 2])
    train(rank, model)


def survives(rank: Rank, model: Any, culprit: int, failing: Step) -> None:
    for _ in range(3):
        train(rank, model)
    fail(rank, model, culprit, failing)
    for _ in range(2):
        train(rank, model)


@scenario()
def test_backward_fails_between_two_wrappers(rank: Rank) -> None:
    """Memory runs out between decoder and encoder: PeerBackwardError elsewhere, and all retry."""

    def failing(model: Any, index: int) -> None:
        model[1](OUT_OF_MEMORY(model[0](batch(index)))).sum().backward()

    survives(rank, two_wrappers(rank), 1, failing)


@scenario()
def test_backward_fails_in_a_gan_discriminator(rank: Rank) -> None:
    """The same inside a discriminator that was wrapped before its generator."""

    def failing(model: Any, index: int) -> None:
        model[1](model[0](batch(index)), inserted(OUT_OF_MEMORY, 3)).sum().backward()

    survives(rank, two_wrappers(rank, backwards=True), 0, failing)


@scenario()
def test_backward_fails_late_in_two_wrappers(rank: Rank) -> None:
    """Memory runs out in the encoder: all ranks raise at once, so they can confer, then retry."""

    def failing(model: Any, index: int) -> None:
        model[1](model[0](batch(index), inserted(OUT_OF_MEMORY, 1))).sum().backward()

    model = two_wrappers(rank)
    for _ in range(3):
        train(rank, model)
    fail(rank, model, 1, failing)
    dist.barrier()  # Say, to agree on a smaller batch.
    train(rank, model)


@scenario()
def test_backward_fails_before_two_wrappers(rank: Rank) -> None:
    """A rank fails in its loss, and gives up the step in forward's order: exact."""
    model = two_wrappers(rank, backwards=True)
    train(rank, model)
    model.zero_grad()
    output = model(batch(rank.index))
    try:
        (OUT_OF_MEMORY(output) if rank.index == 1 else output).square().sum().backward()
    except torch.OutOfMemoryError:
        for wrapper in model:
            wrapper.sync_gradients()
    require_exact(model, plain, [0], rank.world)
