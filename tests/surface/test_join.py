import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from flexreduce import FlexDDP
from support import cases
from support.oracle import Subject, assert_gradients
from support.ranks import run_ranks

STEPS = [2, 7, 5]


@pytest.mark.parametrize("by_initial_size", [True, False])
@pytest.mark.parametrize(
    "case",
    [cases.plain, cases.task_head_per_rank, cases.reentrant_layerdrop, cases.sparse_embeddings],
    ids=lambda case: case.name,
)
def test_joined_ranks_count_as_zero(case, by_initial_size, transport):
    def body(rank, world):
        subject = Subject(rank, world, case.build)
        for _ in range(2):
            with subject.model.join(divide_by_initial_world_size=by_initial_size):
                for step in range(STEPS[rank]):
                    subject.raw.zero_grad()
                    active = [each for each in range(world) if step < STEPS[each]]
                    divisor = world if by_initial_size else len(active)
                    expected = subject.expected(case.step, step, ranks=active, divisor=divisor)
                    subject.run(case.step, step)
                    assert_gradients(subject.raw, expected)

    run_ranks(body, world=3)


def test_all_ranks_end_with_the_last_ones_model(transport):
    def body(rank, world):
        model = FlexDDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(rank)
        with model.join():
            train(model, optimizer, STEPS[rank])
            own = state_of(model)
        return own, state_of(model)

    before, after = zip(*run_ranks(body, world=3), strict=True)
    assert before[0] != before[1] != before[2] and after == (before[1],) * 3


def test_a_sharded_optimizer_joins_too(transport):
    def body(rank, world):
        model = FlexDDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        torch.manual_seed(rank)
        with Join([model, optimizer]):
            train(model, optimizer, STEPS[rank])
        return state_of(model)

    first, *others = run_ranks(body, world=3)
    assert others == [first] * 2 and first["module.1.num_batches_tracked"] == max(STEPS)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(cases.batch()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


def test_throw_on_early_termination():
    def body(rank, world):
        subject = Subject(rank, world)
        with (
            pytest.raises(RuntimeError, match=r"exhausted"),
            subject.model.join(throw_on_early_termination=True),
        ):
            subject.check_steps(STEPS[rank])

    run_ranks(body)
