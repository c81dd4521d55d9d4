"""Join, with the features that torch's Join does not expect."""

from typing import Any

import torch.distributed as dist

from combinations.steps import (
    Rank,
    Stack,
    batch,
    gathered,
    plain,
    require_exact,
    scenario,
    train,
    train_or_skip,
    uneven,
    unless_all_raise,
)


@scenario()
def test_join_divisor_ends_with_the_block(rank: Rank) -> None:
    """After a join that divides by the active ranks, a round by hand divides by all again."""
    model = rank.wrap(Stack())
    with model.join(divide_by_initial_world_size=False):
        for active in uneven(rank, [1, 3]):
            train(rank, model, plain, active, len(active))
    model.zero_grad()
    plain(model.module, rank.index)
    model.sync_gradients()
    require_exact(model, plain, range(rank.world))


def two_losses(model: Any, index: int) -> None:
    output = model(batch(index))
    output.square().sum().backward(retain_graph=True)
    model.zero_grad()  # As after the first loss's optimizer step.
    output.sum().backward()


@scenario(world=3)
def test_second_backward_while_a_rank_has_joined(rank: Rank) -> None:
    """Two backwards a forward, after rank 0 has joined: exact, or SyncError on the active ranks."""
    model, others = rank.wrap(Stack()), dist.new_group([1, 2])
    with model.join():
        train(rank, model)
        if rank.index > 0:
            with unless_all_raise(others):
                train(rank, model, two_losses, [1, 2])
    train(rank, model)


@scenario()
def test_skipped_step_inside_join(rank: Rank) -> None:
    """Inside `join()` a rank calls `sync_gradients()` for a batch with no labels: exact."""
    model = rank.wrap(Stack())
    with model.join():
        train(rank, model)
        train_or_skip(rank, model, skipper=1)
        if rank.index == 1:
            train(rank, model, plain, [1])


@scenario()
def test_skipped_step_after_join(rank: Rank) -> None:
    """In the first step after a `join()` block, a rank calls `sync_gradients()`: exact."""
    model = rank.wrap(Stack())
    with model.join():
        for active in uneven(rank, [1, 2]):
            train(rank, model, plain, active)
    train_or_skip(rank, model, skipper=0)
    train(rank, model)
    assert gathered(rank.index) == [0, 1], "the group's collectives are out of step"
