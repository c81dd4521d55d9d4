"""Several wrappers, on one process group and on several."""

import copy
import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from torch import nn

from combinations.steps import (
    OUT_OF_MEMORY,
    WIDTH,
    Rank,
    Stack,
    bare,
    batch,
    fail,
    inserted,
    plain,
    require_exact,
    run_scenario,
    scenario,
    train,
    train_or_skip,
    two_wrappers,
)
from flexreduce import RankLostError, SyncError


def by_hand(model, order):
    for at in order:
        model[at].sync_gradients()


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_rank_may_call_sync_gradients_in_any_order(is_copy, transport):
    def body(rank: Rank) -> None:
        original = nn.Sequential(*(rank.wrap(Stack(buffers=True)) for _ in range(3)))
        for order in itertools.permutations(range(3)):
            model = copy.deepcopy(original) if is_copy else original
            model.zero_grad()
            by_hand(model, order) if rank.index == 1 else plain(model, rank.index)
            require_exact(model, plain, [0, 2], rank.world)

    run_scenario(body, world=3)


@scenario(world=3)
def test_ranks_that_call_it_in_different_orders_raise_and_lose_nothing(rank: Rank) -> None:
    model = two_wrappers(rank)
    plain(bare(model), rank.index)
    with pytest.raises(SyncError, match=r"rank 0 is synchronising wrapper 1.*while rank 2"):
        by_hand(model, [1, 0] if rank.index == 2 else [0, 1])
    by_hand(model, [1, 0])
    require_exact(model, plain, range(rank.world))


@scenario()
def test_two_copies_of_one_wrapper_cannot_be_mixed_up(rank: Rank) -> None:
    original = rank.wrap(Stack())
    copies = [copy.deepcopy(original) for _ in range(2)]
    with pytest.raises(SyncError, match="of 2 copies of one wrapper, rank 0 is using number 1"):
        copies[rank.index].sync_gradients()
    for model in (original, *copies):
        train(rank, model)


@scenario()
def test_a_model_that_differs_is_refused_when_it_is_first_used(rank: Rank) -> None:
    model = rank.wrap(Stack())
    other = rank.wrap(nn.Linear(WIDTH, WIDTH + rank.index), init_sync=False)
    train(rank, model)
    with pytest.raises(SyncError, match="expects same model"):
        other.sync_gradients() if rank.index else plain(model, rank.index)
    train(rank, model)


def on_two_groups(rank: Rank) -> nn.Sequential:
    groups = [None, dist.new_group()]
    return nn.Sequential(*(rank.wrap(Stack(), process_group=group) for group in groups))


@scenario()
def test_wrappers_on_two_groups_survive_a_failure_between_them(rank: Rank) -> None:
    def failing(model, index):
        model[1](OUT_OF_MEMORY(model[0](batch(index)))).sum().backward()

    model = on_two_groups(rank)
    for _ in range(2):
        train(rank, model)
        train_or_skip(rank, model, skipper=0)
        fail(rank, model, 1, failing)


@scenario(world=3, timeout=1800)
def test_on_two_groups_a_different_order_raises_promptly(rank: Rank) -> None:
    model = on_two_groups(rank)
    train(rank, model)
    with pytest.raises(RankLostError, match="different process groups"):
        by_hand(model, [1, 0]) if rank.index == 1 else plain(model, rank.index)


@scenario(world=3)
def test_a_failure_reaches_the_ranks_of_every_group(rank: Rank) -> None:
    """Rank 0 shares one wrapper with rank 1, whose backward raises, and another with rank 2."""
    groups = {peer: dist.new_group([0, peer]) for peer in (1, 2)}
    own = [peer for peer in groups if rank.index in (0, peer)]
    model = nn.Sequential(*(rank.wrap(Stack(), process_group=groups[peer]) for peer in own))

    def failing(model, index):
        model[0](batch(index), inserted(OUT_OF_MEMORY, 3)).sum().backward()

    fail(rank, model, 1, failing)
    model.zero_grad()
    plain(model, rank.index)
    assert [wrapper.stats().rounds for wrapper in model] == [1] * len(own)


@scenario()
def test_threads_train_wrappers_on_their_own_groups_at_once(rank: Rank) -> None:
    def loop(at):
        time.sleep(4 * (at == rank.index))  # Longer than a wait that is taken for a deadlock.
        for _ in range(3):
            train(rank, model[at])

    model = on_two_groups(rank)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(loop, range(2)))


@scenario()
def test_one_wrapper_is_back_to_one_message_when_the_other_is_gone(rank: Rank) -> None:
    model, other = two_wrappers(rank)
    for _ in range(4):
        train(rank, model)
    assert model.stats().last.host_messages == 2
    del other
    gc.collect()
    for _ in range(2):
        train(rank, model)
    assert model.stats().last.host_messages == 1


@scenario(timeout=1800)
def test_a_rank_that_drops_one_of_two_wrappers_is_named(rank: Rank) -> None:
    kept, other = two_wrappers(rank)
    train(rank, kept)
    if rank.index == 1:
        del other
        gc.collect()
        time.sleep(5)
        return
    with pytest.raises(RankLostError, match="rank 1 is gone: it has dropped its wrapper"):
        plain(other, rank.index)


@scenario()
def test_a_layer_may_be_shared_with_a_native_wrapper(rank: Rank) -> None:
    first, second = Stack(), Stack()
    second.layers[2] = first.layers[5]
    model = nn.Sequential(rank.wrap(first), nn.parallel.DistributedDataParallel(second))
    for _ in range(5):
        train(rank, model)
