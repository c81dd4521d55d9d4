"""A sharded model leaves the rest of the process alone, and shares a backward with a FlexDDP."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from flexreduce import FlexDDP, RankLostError, fully_shard
from jobs.sharded import backward_on_another_thread, make_group_again
from sharded import oracle
from sharded.models import Layer, Stack
from sharded.oracle import in_ranks
from sharded.scenarios import layerdrop
from support.cases import WIDTH, batch
from support.oracle import Subject

pytestmark = [oracle.needs_support, pytest.mark.torch_internals]


@in_ranks()
def test_another_thread_is_inside_a_backward(rank, world):
    def step(model, rank, number):
        with backward_on_another_thread():
            return layerdrop(model, rank, number)

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_one_rank_fits_a_temperature_after_an_evaluation(rank, world):
    def step(model, rank, number):
        layerdrop(model, rank, number)
        with torch.no_grad():
            logits = model(batch())
        if rank == 0:
            oracle.backward(logits / torch.ones((), requires_grad=True))
        return layerdrop(model, rank, number)

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_a_rank_that_skipped_a_replayed_gather_is_still_served(rank, world):
    model, _ = oracle.twins(Stack, reshard_after_forward=False)
    with torch.no_grad():
        for order in [range(4)] * 3 + [(0, 1, 3) if rank else range(4)]:
            for module in (model, *model.layers):
                module.reshard()
            model(batch(), order)
        model(batch())
    store = dist.distributed_c10d._get_default_store()
    store.set(f"done {rank}", "")
    store.wait([f"done {each}" for each in range(world)], timedelta(seconds=15))


@in_ranks()
def test_forwards_on_weights_that_all_ranks_hold_need_no_peer(rank, world):
    model, bare = oracle.twins(Stack, reshard_after_forward=False)
    with torch.no_grad():
        for x in [batch() for _ in range(1 + 2 * rank)]:
            oracle.assert_close(model(x), bare(x), "a score")
    store = dist.distributed_c10d._get_default_store()
    store.set(f"scored {rank}", "")
    store.wait([f"scored {each}" for each in range(world)], timedelta(seconds=15))


@in_ranks()
def test_native_ddp_joins_beside_a_sharded_model(rank, world):
    teacher, _ = oracle.twins(Stack)
    features = teacher(batch()).detach()
    student = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, 2))
    with student.join():
        for _ in range(1 + 2 * rank):
            oracle.backward(student(features))
    dist.all_gather_object(weights := [None] * world, student.module.weight.tolist())
    assert weights[0] == weights[1]


@in_ranks()
def test_flexddp_overlaps_and_joins_beside_a_sharded_teacher(rank, world):
    teacher, _ = oracle.twins(lambda: Stack().requires_grad_(False))
    teacher(batch())
    student = Subject(rank, world)
    student.check_steps()
    assert student.model.stats().overlap_off is None
    with student.model.join():
        for _ in range(1 + 2 * rank):
            student.run()
    student.check_steps()


@in_ranks()
def test_flexddp_says_that_it_waited_for_a_sharded_model(rank, world):
    model, _ = oracle.twins(Stack)
    first = FlexDDP(Layer())
    for _ in range(3):
        oracle.backward(model(first(batch())))
    assert "a sharded model" in first.stats().overlap_off


@in_ranks()
def test_skipping_a_flexddp_before_a_sharded_model_is_refused(rank, world):
    model, _ = oracle.twins(Stack)
    head = FlexDDP(Layer())
    output = head(model(batch()))
    with pytest.raises(RankLostError, match="on the sharded model before you call it on a FlexDDP"):
        head.sync_gradients() if rank else oracle.backward(output)


@in_ranks()
def test_rank_that_skips_a_backward_with_collectives_is_told_the_way_out(rank, world):
    model, _ = oracle.twins(Stack)
    output = model(batch())
    output.register_hook(lambda _: oracle.meet(model))
    with pytest.raises(RankLostError, match=r"\(0 \* loss\)\.backward\(\)"):
        model.sync_gradients() if rank else oracle.backward(output)


@in_ranks()
def test_new_group_in_which_one_rank_has_sharded_before(rank, world):
    mesh = oracle.device_mesh()
    if rank == 0:
        fully_shard(nn.Linear(2, 2), mesh=mesh)
    dist.barrier()
    make_group_again(rank, world)
    oracle.train(Stack, layerdrop, steps=1)


@in_ranks(world=1)
def test_one_process_poses_as_a_job_on_the_fake_backend(rank, world):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    model, _ = oracle.twins(Stack)
    for _ in range(4):
        oracle.backward(model(batch()))
    assert model.stem.weight.grad.to_local().shape == (1, WIDTH)


@in_ranks(world=1)
def test_zero_grad_of_other_modules_is_torchs_own(rank, world):
    methods = nn.Module.zero_grad, torch.optim.Optimizer.zero_grad
    model, other = oracle.twins(Stack)
    oracle.backward(model(batch()))
    assert (nn.Module.zero_grad, torch.optim.Optimizer.zero_grad) == methods
    assert "zero_grad" not in vars(other)


@in_ranks()
def test_profiler_has_ranges(rank, world):
    model, _ = oracle.twins(Stack)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        oracle.backward(model(batch()))
    names = {event.name for event in profile.events()}
    assert {"flexreduce::open", "flexreduce::ask_peers", "flexreduce::close"} <= names
