"""A buffer that is a cache may have another size on each rank, or exist on only some."""

import pytest
import torch

from combinations.steps import (
    Stack,
    batch,
    gathered,
    run_scenario,
    scenario,
    train,
    train_or_skip,
    uneven,
)
from flexreduce import SyncError
from support.faults import our_warnings


def cache(model, name, value):
    model.module.register_buffer(name, value, persistent=False)


def require_statistics_of_first_rank(model):
    expected = gathered(model.module.norm.running_mean.tolist())[0]
    with torch.no_grad():
        model.eval()(batch(0))
    assert model.train().module.norm.running_mean.tolist() == expected


CACHES = {
    "sizes": lambda index: {"table": torch.full((2 + index,), index)},
    "shapes": lambda index: {"table": torch.full((2, 3) if index else (3, 2), index)},
    "types": lambda index: {"table": torch.full((2,), index).to(torch.int8 if index else int)},
    "first rank only": lambda index: {} if index else {"table": torch.ones(2)},
    "last rank only": lambda index: {"table": torch.ones(2)} if index == 2 else {},
    "other names": lambda index: {f"table{index}": torch.full((2,), index)},
}


@pytest.mark.parametrize("caches_of", CACHES.values(), ids=CACHES)
def test_it_stays_local_with_one_warning_and_the_rest_are_broadcast(caches_of):
    def body(rank):
        model = rank.wrap(Stack(buffers=True))
        train(rank, model)
        train(rank, model)
        for name, value in caches_of(rank.index).items():
            cache(model, name, value)
        with our_warnings() as texts:
            for skipper in (1, 2, 1):
                train_or_skip(rank, model, skipper)
                train(rank, model)
                require_statistics_of_first_rank(model)
        for name, value in caches_of(rank.index).items():
            assert torch.equal(model.module.get_buffer(name), value)
        assert len(texts) == (rank.index == 0)
        assert all("'table" in text and "params_and_buffers_to_ignore" in text for text in texts)

    run_scenario(body, world=3)


@scenario()
def test_caches_that_agree_again_are_broadcast_whatever_their_order(rank):
    model = rank.wrap(Stack(buffers=True))
    cache(model, "one" if rank.index else "other", torch.zeros(5))
    train(rank, model)
    cache(model, "one", torch.full((2,), 1 + rank.index))
    cache(model, "other", torch.full((2,), 10 + rank.index))
    train(rank, model)
    assert model.module.one.tolist() == [1, 1] and model.module.other.tolist() == [10, 10]


@scenario(world=3)
def test_the_end_of_a_join_leaves_it_alone(rank):
    model = rank.wrap(Stack(buffers=True))
    with model.join():
        for number, active in enumerate(uneven(rank, [1, 4, 2])):
            cache(model, "table", torch.full((1 + number,), number))
            train(rank, model, ranks=active)
    assert model.module.table.tolist() == [[0], [3] * 4, [1] * 2][rank.index]
    statistics = gathered(model.module.norm.running_mean.tolist())
    assert statistics[0] == statistics[1] == statistics[2]


@scenario()
def test_one_that_differs_when_wrapping_is_named(rank):
    module = Stack()
    module.register_buffer("table", torch.zeros(1 + rank.index))
    with pytest.raises(SyncError, match=r"buffer 'table'.*_ddp_params_and_buffers_to_ignore"):
        rank.wrap(module)


@scenario()
def test_steady_buffers_are_not_compared_again(rank):
    model = rank.wrap(Stack(buffers=True))
    train(rank, model)
    model.reducer.buffers.alike_on_all_ranks = lambda: pytest.fail("they were compared")
    for _ in range(3):
        train(rank, model)
        require_statistics_of_first_rank(model)
