"""Ranks that die, stall, raise or ask for the impossible are named, and none of them hangs."""

import os
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from flexreduce import PeerBackwardError, RankLostError, SyncError, fully_shard
from sharded import oracle
from sharded.models import Layer, Stack
from sharded.scenarios import layerdrop
from support.cases import DEPTH, batch
from support.faults import listen_to_log
from support.ranks import run_ranks

pytestmark = oracle.needs_support


def step_that_calls(model, action, where):
    """`action` runs halfway through the forward or the backward."""

    def call(layer, x):
        if layer is model.layers[2] and where == "forward":
            action()
        elif layer is model.layers[2]:
            x.register_hook(lambda _: action())
        return layer(x)

    oracle.backward(model(batch(), call=call))


def warm_up(model, steps):
    for _ in range(steps):
        oracle.backward(model(batch()))
    model.zero_grad()


# After three equal steps the ranks replay a recording, and so wait in a collective.
asking_or_replayed = pytest.mark.parametrize("steps_before", [1, 3], ids=["asking", "replayed"])


@asking_or_replayed
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_dead_rank_is_named(where, steps_before):
    def body(rank, world):
        model, _ = oracle.twins(Stack)
        warm_up(model, steps_before)
        with pytest.raises(RankLostError, match="rank 1 is gone"):
            step_that_calls(model, lambda: os._exit(1) if rank == 1 else None, where)
        with pytest.raises(RankLostError, match="cannot go on, since rank 1 is gone"):
            model(batch())

    run_ranks(body, 3, may_die=[1], deadline=30)


def test_dead_rank_is_named_on_a_mesh_with_no_group_of_its_own():
    def body(rank, world):
        names = ("stage", "replicate", "shard")
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)["replicate", "shard"]
        if rank >= 4:
            return
        model, bare = oracle.twins(Stack, mesh=mesh)
        oracle.check_step(model, bare, layerdrop, 0, data_ranks=(rank, 4))
        with pytest.raises(RankLostError, match="rank 3 is gone"):
            step_that_calls(model, lambda: os._exit(1) if rank == 3 else None, "backward")

    run_ranks(body, 8, may_die=[3], deadline=60)


@asking_or_replayed
def test_stalled_rank_is_logged_and_training_goes_on(steps_before, monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_STALL_SECONDS", "1")

    def body(rank, world):
        model, bare = oracle.twins(Stack)
        warm_up(model, steps_before)
        lines = listen_to_log()
        step_that_calls(model, lambda: time.sleep(2 * (rank == 2)), "backward")
        model.zero_grad()
        oracle.check_step(model, bare, layerdrop, 0)
        return lines

    assert "rank 2 has not reached round" in run_ranks(body, 3)[0][0]


def test_rank_that_never_comes_is_named_at_the_timeout():
    def body(rank, world):
        model, _ = oracle.twins(Stack)
        warm_up(model, 1)
        with pytest.raises(RankLostError, match="timeout: rank 1 has not reached round 2"):
            step_that_calls(model, lambda: time.sleep(60 * rank), "forward")

    run_ranks(body, timeout=3, never_return=[1], deadline=30)


def test_a_group_with_a_longer_timeout_may_be_waited_on_for_longer():
    def body(rank, world):
        patient = dist.new_group(timeout=torch.distributed.default_pg_timeout)
        model, bare = oracle.twins(Stack)
        warm_up(model, 1)
        time.sleep(3 * rank)
        dist.barrier(patient)
        oracle.check_step(model, bare, layerdrop, 0)

    run_ranks(body, timeout=2)


def raise_on(rank):
    if dist.get_rank() == rank:
        raise ArithmeticError("planted")


@asking_or_replayed
def test_backward_that_raises_is_named_and_leaves_nothing_behind(steps_before):
    def body(rank, world):
        model, bare = oracle.twins(Stack)
        warm_up(model, steps_before)
        error, text = (ArithmeticError, "planted") if rank == 1 else (PeerBackwardError, "rank 1")
        with pytest.raises(error, match=text):
            step_that_calls(model, partial(raise_on, 1), "backward")
        model.zero_grad()
        oracle.compare(model, bare, layerdrop)

    run_ranks(body, 3)


@asking_or_replayed
def test_rank_whose_forward_raised_can_still_take_part(steps_before):
    def step(model, rank, number):
        def call(layer, x):
            if rank == 1 and layer is model.layers[2]:
                return layer(x[:, :1])  # The unit raises after it has been gathered.
            return layer(x)

        with suppress(RuntimeError):
            return oracle.backward(model(batch(), call=call if number == 0 else Layer.__call__))
        return oracle.skip_backward(model)

    def body(rank, world):
        model, bare = oracle.twins(Stack)
        warm_up(model, steps_before)
        oracle.compare(model, bare, step, steps=2)

    run_ranks(body)


@pytest.mark.parametrize("next_comes", ["step", "collective"])
def test_rank_that_skips_its_backward_is_named(next_comes):
    def body(rank, world):
        model, _ = oracle.twins(Stack)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with pytest.raises(RankLostError, match=r"out of step.*rank 1 is .*sync_gradients\(\)"):
            for _ in range(2):
                output = model(batch())
                if rank == 0:
                    oracle.backward(output)
                optimizer.step() if next_comes == "step" else oracle.meet(model)

    run_ranks(body, deadline=30)


def test_collective_that_only_some_ranks_reach_is_named():
    class Communicating(Layer):
        def forward(self, x):
            dist.all_reduce(torch.ones(1))
            return super().forward(x)

    def body(rank, world):
        model, _ = oracle.twins(partial(Stack, Communicating))
        expected = "rank 0 is at allreduce .* 'layers.1'.*rank 1 is at allreduce .* 'layers.2'"
        with pytest.raises(SyncError, match=expected):
            model(batch(), [0, 1 + rank])

    run_ranks(body, deadline=30)


def test_different_models_are_refused_by_parameter():
    def body(rank, world):
        model, _ = oracle.twins(partial(Stack, partial(Layer, hidden=4 + rank)))
        expected = r"rank 0 has 'layers.0.up.weight' of shape \(4, 8\).*rank 1 has .* \(5, 8\)"
        with pytest.raises(SyncError, match=expected):
            model(batch())

    run_ranks(body, deadline=30)


def test_root_of_torchs_own_is_refused():
    def body(rank, world):
        model, mesh = Stack(), oracle.device_mesh()
        fully_shard(model.layers[DEPTH - 1], mesh=mesh)
        fsdp.fully_shard(model, mesh=mesh)
        with pytest.raises(SyncError, match="Use flexreduce's for the root too"):
            model(batch())

    run_ranks(body, deadline=30)
