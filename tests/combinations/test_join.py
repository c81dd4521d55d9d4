"""Join, with the features that torch's Join does not expect."""

import contextlib
import time
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel.distributed import _BufferCommHookLocation

from combinations.steps import (
    Rank,
    Stack,
    batch,
    gathered,
    is_wrapper,
    plain,
    require_exact,
    run_scenario,
    scenario,
    train,
    train_or_skip,
    two_wrappers,
    uneven,
)
from flexreduce import SyncError
from support.joinable import StepCounter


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
    """Two backwards a forward, after rank 0 has joined: exact."""
    model = rank.wrap(Stack())
    with model.join():
        train(rank, model)
        if rank.index > 0:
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


@scenario()
def test_one_join_object_serves_several_epochs(rank: Rank) -> None:
    model = rank.wrap(Stack(buffers=True))
    join = Join([model], divide_by_initial_world_size=False)
    for counts in ([1, 3], [2, 0]):
        with join:
            for active in uneven(rank, counts):
                train(rank, model, plain, active, len(active))
        train_or_skip(rank, model, skipper=0)


@scenario()
def test_a_block_that_throws_ends_as_well(rank: Rank) -> None:
    model = rank.wrap(Stack(buffers=True))
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        train_or_skip(rank, model, skipper=1)
        for _ in uneven(rank, [1, 2]):
            train(rank, model)
    train(rank, model)
    train_or_skip(rank, model, skipper=0)


@scenario()
def test_evaluation_inside_a_block_needs_no_round(rank: Rank) -> None:
    model = rank.wrap(Stack(buffers=True))
    with model.join():
        for active in uneven(rank, [1, 3]):
            train(rank, model, plain, active)
            with torch.no_grad():
                model(batch(0))
    train(rank, model)


@pytest.mark.parametrize("counter_is_first", [False, True])
def test_another_joinable_takes_its_part_once_for_each_forward(counter_is_first):
    def body(rank: Rank) -> int:
        model, counter = rank.wrap(Stack(buffers=True)), StepCounter()

        def step(model, index):
            for synchronises in (False, True):
                with contextlib.ExitStack() as stack:
                    if is_wrapper(model) and not synchronises:
                        stack.enter_context(model.no_sync())
                    if is_wrapper(model) and counter_is_first:
                        counter.step()
                    plain(model, index)
                    if is_wrapper(model) and not counter_is_first:
                        counter.step()

        with Join([counter, model] if counter_is_first else [model, counter]):
            for active in uneven(rank, [1, 3]):
                train(rank, model, step, active)
        return counter.total

    assert run_scenario(body) == [8, 8]


@scenario()
def test_a_repeat_that_another_joinable_cannot_follow_is_refused(rank: Rank) -> None:
    model, counter = rank.wrap(Stack()), StepCounter()
    with Join([model, counter]):
        if rank.index == 1:
            with pytest.raises(SyncError, match=r"rank 1 ran a second backward.*rank 0 cannot"):
                two_losses(model, rank.index)
            counter.step()
    train(rank, model)


@scenario()
def test_a_wrapper_that_the_join_does_not_list_is_refused(rank: Rank) -> None:
    listed, other = two_wrappers(rank)
    with listed.join():
        if rank.index == 1:
            with pytest.raises(SyncError, match="a Join must list every wrapper"):
                plain(other, rank.index)
    train(rank, other)


@scenario()
def test_a_joined_rank_runs_the_buffer_hook(rank: Rank) -> None:
    model, calls = rank.wrap(Stack(buffers=True)), []

    def hook(_, buffers):
        calls.append(None)
        return [dist.all_reduce(buffers["norm.running_mean"], async_op=True).get_future()]

    model._register_buffer_comm_hook(None, hook, _BufferCommHookLocation.POST_FORWARD)
    with model.join():
        for active in uneven(rank, [1, 3]):
            train(rank, model, plain, active)
    assert len(calls) == 3


@scenario()
def test_the_rank_with_the_last_local_steps_gives_the_final_model(rank: Rank) -> None:
    model = rank.wrap(Stack(buffers=True))
    with model.join():
        train(rank, model)
        for _ in uneven(rank, [3, 1]):
            with model.no_sync():
                plain(model, rank.index)
    assert model.module.norm.num_batches_tracked == 4


@scenario(world=4, timeout=3)
def test_a_joined_rank_waits_for_as_long_as_forwards_go_on(rank: Rank) -> None:
    model = rank.wrap(Stack())
    with model.join():
        for _ in uneven(rank, [50, 0, 0, 0]):
            with torch.no_grad():
                model(batch(0))
            time.sleep(0.1)
    train(rank, model)


@scenario(world=3)
def test_a_layer_in_two_wrappers_is_divided_once(rank: Rank) -> None:
    stacks = [Stack() for _ in range(3)]
    stacks[1].layers[2] = stacks[2].layers[4] = stacks[0].layers[2]
    model = nn.Sequential(*map(rank.wrap, stacks))
    with Join(list(model)):
        for active in uneven(rank, [1, 3, 5]):
            train(rank, model, plain, active)


@scenario(world=3)
def test_a_shared_layer_is_divided_once_if_the_second_round_starts_late(rank: Rank) -> None:
    def one_after_the_other(model, index):
        plain(model[0], index)
        loss = model[1](batch(index, 1)).square().sum()
        if is_wrapper(model[1]) and index == 2:
            time.sleep(2.5)  # Rank 1 stops waiting for its turn, and goes on with backward.
        loss.backward()

    stacks = [Stack(), Stack()]
    stacks[1].layers[2] = stacks[0].layers[2]
    model = nn.Sequential(*map(rank.wrap, stacks))
    train(rank, model)
    with Join(list(model)):
        for active in uneven(rank, [0, 1, 1]):
            train(rank, model, one_after_the_other, active)


@scenario()
def test_a_rank_may_join_in_the_middle_of_another_joinables_iteration(rank: Rank) -> None:
    """Rank 0's last step fails before it has reached its first wrapper."""
    model, counter = two_wrappers(rank), StepCounter()
    with Join([*model, counter]):
        with pytest.raises(SyncError, match="in the same order"):
            model[1 - rank.index].sync_gradients()
        for order in [(0, 1), (1, 0)] if rank.index == 1 else []:
            for at in order:
                model[at].sync_gradients()
            counter.step()
    assert counter.total == 2
