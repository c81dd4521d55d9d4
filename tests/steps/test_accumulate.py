"""What tests/jobs/steps.py does not draw: errors, costs, and the tools around the loop."""

import copy
import math
from contextlib import suppress
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from flexreduce import FlexDDP, PeerBackwardError, SyncError, accumulate, fully_shard
from meshes import model as meshes
from sharded import oracle
from sharded.models import Stack
from support.faults import our_warnings
from support.oracle import TINY_BUCKETS, assert_gradients, gradients_of, mean_of
from support.ranks import run_ranks


def replicated():
    torch.set_default_dtype(torch.float64)
    bare = Stack()
    raw = copy.deepcopy(bare)
    return FlexDDP(raw, **TINY_BUCKETS), raw, bare


def sharded():
    model, bare = oracle.twins(Stack)
    return model, model, bare


both_kinds = pytest.mark.parametrize(
    "build", [replicated, pytest.param(sharded, marks=oracle.needs_support)]
)


def batches(rank, count):
    dice = torch.Generator("cpu").manual_seed(rank)
    return [torch.randn(1 + rank + at, 8, generator=dice, device="cpu") for at in range(count)]


def loss_of(model, rows):
    return model(rows.to(torch.get_default_device())).square().sum()


def of_one_process(bare, everyones, divisor=None, loss_of=loss_of):
    twin, every = copy.deepcopy(bare), [rows for own in everyones for rows in own]
    for rows in every:
        loss_of(twin, rows).backward()
    return mean_of([gradients_of(twin)], divisor or sum(map(len, every)))


def check_step(model, raw, bare, counts=(3, 1), loss_of=loss_of):
    raw.zero_grad()
    everyones = [batches(at, count) for at, count in enumerate(counts)]
    step = accumulate(model, everyones[dist.get_rank()], weight=len)
    assert step.total_weight == sum(len(rows) for own in everyones for rows in own)
    for rows in step:
        loss_of(model, rows).backward()
    assert_gradients(raw, of_one_process(bare, everyones, loss_of=loss_of))


@both_kinds
def test_bad_weights_raise_on_every_rank_and_change_nothing(build):
    def body(rank, world):
        model, raw, bare = build()
        check_step(model, raw, bare)
        for bad in (-1, math.nan, torch.tensor(math.inf), torch.ones(2), None):
            with pytest.raises(SyncError, match="on rank 1, the weight of micro-batch 1 is"):
                accumulate(model, [1, bad if rank else 1], weight=lambda each: each)
        with pytest.raises(SyncError if rank else ZeroDivisionError, match="division by zero"):
            accumulate(model, [rank], weight=lambda each: 1 / each)
        for _ in accumulate(model, [0], weight=float):
            with pytest.raises(SyncError, match="inside its own loop"):
                accumulate(model, [])
        assert_gradients(raw, of_one_process(bare, [batches(0, 3), batches(1, 1)]))

        with pytest.raises(SyncError, match="add up to zero"):
            for rows in accumulate(model, batches(rank, rank), weight=lambda _: 0):
                loss_of(model, rows).backward()
        check_step(model, raw, bare)

    run_ranks(body, timeout=20)


@both_kinds
def test_break_skips_the_rest_and_an_exception_fails_the_step(build):
    def body(rank, world):
        model, raw, bare = build()
        for wrap in (iter, enumerate, lambda step: tqdm(step, disable=True)):
            raw.zero_grad()
            own = batches(rank, 3)
            for at, _ in zip(range(9), wrap(accumulate(model, own)), strict=False):
                if (rank, at) == (1, 1):
                    break
                loss_of(model, own[at]).backward()
                model.sync_gradients()  # It does nothing in the loop.
            assert_gradients(raw, of_one_process(bare, [batches(0, 3), batches(1, 1)], 6))

        with pytest.raises(KeyError if rank else PeerBackwardError, match=r"rank 1 left|^'key'"):
            for rows in tqdm(accumulate(model, batches(rank, 2)), disable=True):
                loss_of(model, rows).backward()
                {0: 0}["key" if rank else 0]

        with our_warnings() as warned, pytest.raises(KeyError):
            for rows in accumulate(model, batches(rank, 2)):
                loss_of(model, rows).backward()
                if not rank:
                    break
                raise KeyError
            assert not gradients_of(raw)
            raise KeyError
        assert ["cleared, because rank 1 left" in text for text in warned] == [True]
        check_step(model, raw, bare)

    run_ranks(body, timeout=20)


@oracle.in_ranks()
def test_other_iterators_around_the_loop(rank, world):
    model, raw, bare = replicated()
    for wrap in (
        lambda step: zip(range(2), step, strict=False),
        lambda step: enumerate(islice(step, 2)),
    ):
        raw.zero_grad()
        for _, rows in wrap(accumulate(model, batches(rank, 2 + rank))):
            loss_of(model, rows).backward()
        assert_gradients(raw, of_one_process(bare, [batches(0, 2), batches(1, 2)], 5))

    with pytest.raises(ZeroDivisionError if rank else PeerBackwardError), our_warnings():
        for _ in map(lambda each: 1 / each, accumulate(model, [1 - rank])):
            pass

    held = iter(accumulate(model, batches(rank, 2)))
    loss_of(model, next(held)).backward()
    with pytest.raises(SyncError, match="keep its iterator in no variable"):
        torch.optim.SGD(raw.parameters()).step()
    with our_warnings() as warned:
        del held
        sum(loss_of(model, rows) for rows in accumulate(model, batches(rank, 1)))
    assert "dropped its iterator" in warned[0] and "after the loop is not divided" in warned[1]
    check_step(model, raw, bare)


@both_kinds
def test_a_prefetcher_that_reads_ahead_of_the_loop_gets_a_warning(build):
    def ahead(iterable):
        held = []
        for each in iterable:
            yield from held
            held = [each]
        yield from held

    def body(rank, world):
        (model, *_), (other, *_) = build(), build()
        for wrap, warnings in [(lambda step: islice(step, 1, None), 0), (ahead, 2)]:
            with our_warnings() as warned:
                for _ in range(3):
                    for rows in wrap(accumulate(model, batches(rank, 2))):
                        loss_of(model, rows).backward()
                    loss_of(other, rows).backward()
            assert ["prefetcher reads ahead" in text for text in warned] == [True] * warnings

    run_ranks(body)


@both_kinds
def test_an_error_that_is_caught_in_the_last_backward_fails_the_step_on_all_ranks(build):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    def body(rank, world):
        model, raw, bare = build()
        with pytest.raises(PeerBackwardError, match="backward raised on rank 0"):
            for rows in accumulate(model, batches(rank, 1 - rank)):
                rows.requires_grad_().register_hook(run_out_of_memory)
                with suppress(torch.OutOfMemoryError):
                    loss_of(model, rows).backward()
        check_step(model, raw, bare)

    run_ranks(body, timeout=20)


@oracle.in_ranks()
def test_an_expert_that_two_wrappers_share_is_divided_once(rank, world):
    alone = [dist.new_group([each]) for each in range(world)][rank]
    expert = nn.Linear(1, 1, bias=False)
    first, second = (FlexDDP(expert, expert_groups={expert: alone}) for _ in range(2))
    for steps in (1, 2, 3):
        (first(torch.ones(1)) + second(torch.ones(1))).backward()
        assert expert.weight.grad == steps * 2 / world


def test_under_flexddp_it_is_one_round_that_overlaps_the_last_backward(transport):
    def body(rank, world):
        model, raw, bare = replicated()
        for step in range(6):
            check_step(model, raw, bare)
            assert model.stats().rounds == step + 1
        last = model.stats().last
        assert last.bytes_sent == sum(each.nbytes for each in raw.parameters())
        assert last.bytes_repaired == 0 and last.buckets_launched_early >= last.buckets_launched - 2
        with model.join(), pytest.raises(SyncError, match="inside Join"):
            accumulate(model, [])
        with pytest.raises(TypeError, match="Pass the FlexDDP and not its module"):
            accumulate(raw, [])
        check_step(nn.Sequential(model), raw, bare)

    run_ranks(body)


@oracle.needs_support
@oracle.in_ranks()
def test_sharded_gradients_stay_sharded_and_direct_ones_are_divided_too(rank, world):
    def with_whole_weight(model, rows):
        weight = model.layers[0].up.weight
        weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
        return loss_of(model, rows) + (rows @ weight.T).square().sum()

    model, _, bare = sharded()
    for rows in accumulate(model, batches(rank, 3 - 2 * rank)):
        loss_of(model, rows).backward()
        assert oracle.is_sharded(model) and all(p.grad is not None for p in model.parameters())
    check_step(model, model, bare, (2, 2), with_whole_weight)


@oracle.needs_support
@oracle.in_ranks()
def test_gradient_sync_may_be_off_before_the_loop_and_inside_it(rank, world):
    for setter, replicas in [("set_requires_gradient_sync", None), ("set_requires_all_reduce", 2)]:
        model, bare = oracle.twins(Stack, mesh=oracle.device_mesh(replicas))
        getattr(model, setter)(False)
        loss_of(model, batches(rank, 1)[0]).backward()
        for rows in accumulate(model, batches(rank, 1 + rank), weight=len):
            getattr(model, setter)(False)
            loss_of(model, rows).backward()
        before = of_one_process(bare, [batches(0, 1), batches(1, 1)], world)
        in_loop = of_one_process(bare, [batches(0, 1), batches(1, 2)])
        assert_gradients(model, mean_of([before, in_loop], 1))


@oracle.needs_support
@oracle.in_ranks()
def test_experts_that_are_a_model_of_their_own_are_refused(rank, world):
    model, *_ = sharded()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("tokens", "replicas"))["replicas"]
    experts = fully_shard(nn.Linear(2, 2), mesh=mesh)
    experts.set_gradient_divide_factor(world)
    with pytest.raises(ValueError, match="a FSDPLinear holds experts but has no sharded parent"):
        accumulate([model, experts], [])


@oracle.needs_support
@oracle.in_ranks()
def test_a_compiled_function_may_accumulate_and_clip_a_sharded_model(rank, world):
    model, _, bare = sharded()

    @torch.compile(backend="eager")
    def step(own):
        for rows in accumulate(model, own, weight=len):
            loss_of(model, rows).backward()
        model.clip_grad_norm_(1e9)

    step(batches(rank, 2))
    assert_gradients(model, of_one_process(bare, [batches(0, 2), batches(1, 2)]))


@both_kinds
def test_grad_scaler(build):
    def body(rank, world):
        model, raw, bare = build()
        optimizer = torch.optim.SGD(raw.parameters(), lr=0)
        scaler_class = torch.amp.GradScaler if build is replicated else ShardedGradScaler
        for overflows in (False, True) * 2:
            if not overflows:  # Each phase of training has a new scaler, and rank 0 has no loss.
                scaler = scaler_class("cpu")
            raw.zero_grad()
            for rows in accumulate(model, batches(rank, 2 * rank), weight=len):
                scaler.scale(loss_of(model, rows * math.inf if overflows else rows)).backward()
            scaler.step(optimizer)
            if not overflows:
                assert_gradients(raw, of_one_process(bare, [batches(1, 2)]))
            scaler.update()
        assert scaler.get_scale() == 2**15

    run_ranks(body)


@both_kinds
def test_only_a_rank_that_ran_no_backward_may_step_without_scaling(build):
    def body(rank, world):
        model, raw, _ = build()
        optimizer = torch.optim.SGD(raw.parameters(), lr=0)
        # The second rank has no micro-batch, skips all, runs only the first, or only the last.
        for runs in ([], [True], [False, False], [True, False], [], [False, True]):
            runs = runs if rank else [True]
            raw.zero_grad()
            for does_run in accumulate(model, runs):
                if does_run:
                    loss_of(model, batches(rank, 1)[0]).backward()
            scaler = torch.amp.GradScaler("cpu")
            if any(runs):
                with pytest.raises(AssertionError, match=r"did not use scaler\.scale"):
                    scaler.step(optimizer)
            else:
                scaler.update(new_scale=4.0)
                assert scaler.get_scale() == 4

    run_ranks(body)


@both_kinds
def test_a_rank_whose_loss_is_an_unscaled_zero_may_step(build):
    def body(rank, world):
        (model, raw, _), scaler = build(), torch.amp.GradScaler("cpu")
        for rows in accumulate(torch.nn.ModuleList([model]), batches(rank, 2)):
            loss = loss_of(model, rows)
            (torch.zeros((), requires_grad=True) if rank else scaler.scale(loss)).backward()
        scaler.update(new_scale=4.0)
        assert scaler.get_scale() == 4 and next(raw.parameters()).grad is not None

    run_ranks(body)


def test_a_rank_may_be_idle_for_one_of_two_models_with_a_scaler_each():
    def body(rank, world):
        trained = [(*replicated()[:2], torch.amp.GradScaler("cpu")) for _ in range(2)]
        for (model, _, scaler), count in zip(trained, [1 - rank, 1], strict=True):
            for rows in accumulate(model, batches(rank, count)):
                scaler.scale(loss_of(model, rows)).backward()
        for model, raw, scaler in trained:
            scaler.step(torch.optim.SGD(raw.parameters(), lr=0.1))
            model.check_replicas()

    run_ranks(body)


@pytest.mark.slow
@oracle.in_ranks(4)
def test_on_a_mesh_tensor_parallel_ranks_count_once(rank, world):
    for sizes in [(2, 1), (1, 2)]:
        for is_sharded in [False, True][: 1 + (torch.__version__ >= (2, 13))]:
            subject = meshes.Subject(*sizes, is_sharded=is_sharded)
            size, together = subject.grid.size, subject.grid.tokens.size()
            everyones = [
                [meshes.Batch(at), meshes.Batch(9)][at // together :] for at in range(size)
            ]
            step = accumulate(subject.model, everyones[subject.grid.rank])
            for batch in step:
                subject.model(batch).backward()
            assert step.total_weight == sum(map(len, everyones))
            expected = meshes.expected_gradients(subject.bare, everyones, step.total_weight)
            subject.grid.assert_gradients(subject.raw, expected)


@oracle.in_ranks(1)
def test_one_process_needs_no_wrapper(rank, world):
    *_, bare = replicated()
    raw = copy.deepcopy(bare)
    check_step(raw, raw, bare, counts=[3])
    for rows in accumulate(raw, batches(0, 3), weight=len):
        loss_of(raw, rows).backward()
    assert_gradients(raw, mean_of(2 * [of_one_process(bare, [batches(0, 3)])], 1))
