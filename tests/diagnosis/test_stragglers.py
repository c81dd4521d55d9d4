"""`diagnose()` on real ranks, with delays planted in them."""

import dataclasses
import json
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

from diagnosis.planted import DELAY, PHASES, Planted, assert_blames, sharded, step
from flexreduce import Diagnosis, FlexDDP, SyncError
from sharded.oracle import needs_support
from support.ranks import run_ranks

STEPS = 10


def agreed(body, world=3):
    first, *others = run_ranks(body, world)
    assert all(other == first for other in others)
    return first


def log_a_metric():
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    "where_peers_wait",
    ["round", "buffers", "own collective", pytest.param("shards", marks=needs_support)],
)
def test_a_straggler_is_named_with_its_phase(phase, where_peers_wait):
    def body(rank, world):
        module = Planted(has_buffers=where_peers_wait == "buffers")
        model = sharded(module) if where_peers_wait == "shards" else FlexDDP(module)
        hook = log_a_metric if where_peers_wait == "own collective" else lambda: None
        for _ in range(STEPS):
            step(model, phase if rank == 2 else None, before_forward=hook)
        return model.diagnose()

    found = agreed(body)
    assert_blames(found, 2, phase)
    assert found.slowest_host == socket.gethostname()
    assert found.bytes_skipped == 72 * 4 and found.bytes_sent == 3 * 72 * 4
    assert "skipped 288 B (25%)" in str(found)
    parts = found.compute_seconds + found.waiting_seconds + found.communication_seconds
    assert parts == pytest.approx(found.step_seconds)
    assert json.loads(json.dumps(dataclasses.asdict(found)))["ranks"][2]["rank"] == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.slowest_rank = 0


def test_wait_seconds_counts_the_wait_for_buffers(transport):
    def body(rank, world):
        model = FlexDDP(Planted(has_buffers=True))
        for _ in range(4):
            step(model, "before forward" if rank else None, seconds=0.2)
        return model.stats().last.wait_seconds

    waiting, late = run_ranks(body)
    assert waiting > 0.15 > late


def test_ranks_that_take_turns_are_not_blamed(transport):
    def body(rank, world):
        model = FlexDDP(Planted())
        for at in range(STEPS):
            step(model, "in forward" if at % world == rank else None)
        return model.diagnose()

    found = agreed(body)
    assert found.slowest_rank is found.slowest_host is found.slowest_phase is None
    assert "No rank stands out" in str(found) and "even out" in found.advice


def test_it_follows_recent_steps_through_accumulation_and_evaluation(transport):
    def body(rank, world):
        model, found = FlexDDP(Planted()), []
        for slow, phase, count in ((0, "in forward", 8), (1, "in backward", 34)):
            for _ in range(count):
                with model.no_sync():
                    step(model, phase if rank == slow else None, seconds=0.03)
                step(model)
            with torch.no_grad():  # As for a checkpoint, which says nothing about the steps.
                model(0.5 * (rank == 0))
            step(model)
            found.append(model.diagnose())
        return found

    earlier, later = agreed(body, world=2)
    assert (earlier.slowest_rank, earlier.slowest_phase) == (0, "in forward")
    assert_blames(later, 1, "in backward", seconds=0.03)


def test_a_wait_in_one_wrapper_is_no_work_of_another():
    def body(rank, world):
        first, second = FlexDDP(Planted()), FlexDDP(Planted())
        for _ in range(STEPS):
            step(first, "in backward" if rank == 1 else None)
            step(second)
        return second.diagnose()

    assert_blames(agreed(body), 1, "in backward")


def test_a_background_threads_collective_does_not_count_as_waiting():
    def body(rank, world):
        model, group = FlexDDP(Planted()), dist.new_group()
        saving = threading.Thread(target=dist.barrier, args=[group])
        if rank == 1:
            saving.start()
        for _ in range(STEPS):
            step(model, "in forward" if rank == 1 else None)
        found = model.diagnose()
        if rank == 0:
            saving.start()
        saving.join()
        return found

    assert_blames(agreed(body, world=2), 1, "in forward")


def test_no_rank_is_blamed_for_its_wait_in_an_asynchronous_collective():
    """The optimizer of rank 1 is slow, and rank 0 waits for its broadcast."""

    def body(rank, world):
        model = FlexDDP(Planted())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
        optimizer.optim.register_step_pre_hook(lambda *_: time.sleep(DELAY * rank))
        for _ in range(STEPS):
            model().backward()
            optimizer.step()
        return model.diagnose()

    found = agreed(body, world=2)
    assert found.slowest_rank is None and "the optimizer" in found.advice


def test_a_wait_inside_a_comm_hook_is_no_computing():
    def blocking_hook(state, bucket):
        future = allreduce_hook(state, bucket)
        future.wait()
        return future

    def body(rank, world):
        model = FlexDDP(Planted())
        model.register_comm_hook(None, blocking_hook)
        for _ in range(STEPS):
            step(model, "in backward" if rank == 1 else None)
        return model.diagnose()

    assert_blames(agreed(body, world=2), 1, "in backward")


def test_a_rank_is_not_blamed_for_having_more_batches():
    def body(rank, world):
        model = FlexDDP(Planted())
        with model.join():
            for _ in range(5 + 35 * rank):
                step(model, "in forward", seconds=0.03)
        return model.diagnose()

    found = agreed(body, world=2)
    assert found.slowest_rank is None and 2 <= found.steps <= 4


def test_a_subgroup_names_ranks_as_the_job_does():
    def body(rank, world):
        group = dist.new_group([1, 2])
        if rank > 0:
            model = FlexDDP(Planted(), process_group=group)
            for _ in range(STEPS):
                step(model, "in forward" if rank == 2 else None)
            return model.diagnose()

    assert_blames(run_ranks(body, 3)[1], 2, "in forward")


def test_slow_data_loading_on_every_rank_is_advised_on():
    def body(rank, world):
        model = FlexDDP(Planted())
        for _ in range(STEPS):
            step(model, "before forward")
        return model.diagnose()

    found = agreed(body, world=2)
    assert found.slowest_rank is None and "data loading" in found.advice
    assert found.compute_seconds >= DELAY


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("wrap", [FlexDDP, pytest.param(sharded, marks=needs_support)])
def test_it_may_be_called_before_any_step_and_not_during_one(wrap, world):
    def body(rank, world):
        model = wrap(module := Planted())
        empty = model.diagnose()
        step(model)

        def diagnose_in_backward(seconds):
            if seconds:
                with pytest.raises(SyncError, match=f"rank {rank}: call it between steps"):
                    model.diagnose()
                refusals.append(seconds)

        module.spend, refusals = diagnose_in_backward, []
        step(model, "in backward")
        assert refusals
        return empty, model.diagnose()

    empty, later = agreed(body, world)
    assert empty == Diagnosis(advice=empty.advice) and "No step has been measured" in str(empty)
    assert later.steps == 1 and later.slowest_rank is None


@pytest.mark.parametrize("wrap", [FlexDDP, pytest.param(sharded, marks=needs_support)])
def test_a_call_on_one_rank_alone_raises_and_says_so(wrap):
    def body(rank, world):
        step(model := wrap(Planted()))
        with pytest.raises(SyncError, match=r"diagnose\(\)" if rank == 0 else "out of step"):
            model.diagnose() if rank == 0 else step(model)

    run_ranks(body)


@needs_support
def test_a_sharded_rank_serves_its_peers_while_it_waits_to_diagnose():
    def body(rank, world):
        model = sharded(Planted())
        step(model)
        step(model) if rank else model.sync_gradients()
        with torch.no_grad():
            for _ in range(2 * rank):
                model()
        return model.diagnose().steps, sharded(Planted()).diagnose().steps

    assert agreed(body) == (1, 0)


@needs_support
@pytest.mark.parametrize(
    ("dtypes", "itemsize"),
    [
        ({}, 4),
        ({"param_dtype": torch.bfloat16}, 2),
        ({"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}, 4),
    ],
)
def test_sharded_bytes_are_counted_in_the_type_that_is_reduced(dtypes, itemsize):
    def body(rank, world):
        model = sharded(Planted(), mp_policy=MixedPrecisionPolicy(**dtypes))
        for _ in range(3):
            step(model)
        return model.diagnose()

    found, layer = agreed(body), (8 * 8 + 8) * itemsize
    assert (found.bytes_sent, found.bytes_skipped) == (3 * layer, layer)
