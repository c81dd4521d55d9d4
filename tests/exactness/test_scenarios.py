import pytest
import torch
import torch.distributed as dist

from support import cases, hard_cases
from support.marks import slow
from support.oracle import Subject, assert_gradients, cases_in, check_case
from support.ranks import run_ranks

every_case = pytest.mark.parametrize(
    "case", cases_in(cases) + cases_in(hard_cases), ids=lambda case: case.name
)


@every_case
@pytest.mark.parametrize("world", [slow(2), 3, slow(4)])
def test_gradients_are_the_mean(case, world, transport):
    histories = check_case(case, world)
    assert histories[0][-1].transport == transport


@every_case
@pytest.mark.slow
def test_one_rank(case):
    check_case(case, world=1)


@every_case
@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": None, "find_unused_parameters": True},
        {"gradient_as_bucket_view": False, "init_sync": False},
    ],
    ids=["default-buckets", "own-gradients"],
)
@pytest.mark.slow
def test_other_arguments_change_nothing(case, options):
    check_case(case, **{**options, "init_sync": case.seed_per_rank or "init_sync" not in options})


@pytest.mark.parametrize(
    "case",
    [cases.layerdrop, cases.reentrant_reuse_grows_late, cases.collective_inside_backward],
    ids=lambda case: case.name,
)
def test_a_changing_graph_is_exact_under_static_graph(case, transport):
    check_case(case, static_graph=True)


def test_the_oracle_fails_a_wrapper_that_does_not_average():
    with pytest.raises(AssertionError, match="is not the mean"):
        check_case(cases.plain, prepare=lambda model: model._remove_autograd_hooks())


def test_the_oracle_fails_a_small_gradient_that_is_a_tenth_off():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    layer.weight.grad = torch.full_like(layer.weight, 1.1e-3)
    with pytest.raises(AssertionError, match="is not the mean"):
        assert_gradients(layer, {"weight": torch.full((1, 1), 1e-3)})


def test_subgroups_average_apart_and_leave_new_group_usable(transport):
    def body(rank, world):
        members = [[0, 2], [1, 3]]
        groups = [dist.new_group(ranks) for ranks in members]
        subject = Subject(rank, world, process_group=groups[rank % 2])
        subject.ranks = members[rank % 2]
        subject.check_steps(3 + rank % 2, cases.layerdrop.step)
        count = torch.ones(())
        dist.all_reduce(count, group=dist.new_group(list(range(world))))
        return count.item(), subject.model.stats().transport

    assert run_ranks(body, world=4) == [(4, transport)] * 4
