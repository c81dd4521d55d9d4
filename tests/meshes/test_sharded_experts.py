"""`fully_shard`, with experts on a sub-mesh."""

import gc
import time
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from flexreduce import fully_shard
from flexreduce.sharded._channel import MeshChannel
from meshes.model import Batch, Subject, bare_model, grid
from sharded.oracle import device_mesh, in_ranks, needs_support
from support.oracle import gradients_of, set_gradients

pytestmark = needs_support


def count_exchanges():
    """By the number of ranks that take part. It lasts for the rest of this rank's life."""
    counts, exchange = Counter(), MeshChannel.exchange

    def counted(channel, line, members=None):
        counts[len(members or channel.ranks)] += 1
        return exchange(channel, line, members)

    MeshChannel.exchange = counted
    return counts


def settle(subject, batch_of=Batch):
    gc.collect()  # Passes are recorded anew when an earlier model goes.
    for _ in range(3):
        subject.check_step(batch_of)


@in_ranks(4)
def test_an_idle_expert_keeps_none_whether_or_not_the_step_is_replayed(rank, world):
    for expert_parallel, count in [(2, 4), (2, 3), (4, 4)]:
        subject = Subject(expert_parallel, bare=bare_model(count), is_sharded=True)
        if (expert_parallel, count) == (2, 4):
            settle(subject)
        for experts in [(1, 2), (0,), (0, 1)]:
            subject.check_step(partial(Batch, experts=experts))


@in_ranks(4)
def test_a_steady_step_has_four_exchanges_among_all_ranks(rank, world):
    for sizes in [(2, 1), (1, 2)]:
        subject, counts = Subject(*sizes, is_sharded=True), count_exchanges()
        settle(subject)
        counts.clear()
        subject.check_step()
        assert counts[world] == 4 and counts[2] > 0


@in_ranks(4)
def test_one_rank_may_leave_a_recording_between_two_collectives(rank, world):
    """Its partner is at the next all-to-all by then, and still has to hand out its shards."""
    changes = [
        lambda at: Batch(at, denses=(0, 1, 1, 2) if at == 3 else (0, 1, 2)),
        lambda at: Batch(at, denses=(1,) if at == 0 else (0, 1, 2)),
        lambda at: Batch(at, mixtures=(0, 2) if at < 2 else (0, 1, 2)),
    ]
    for change in changes:
        subject, counts = Subject(is_sharded=True), count_exchanges()
        settle(subject)
        counts.clear()
        subject.check_step(change)
        assert counts[2] > 0, "the step was not replayed"
        subject.check_step()


@pytest.mark.slow
@in_ranks(4)
def test_clipping_counts_each_expert_and_shard_once(rank, world):
    for sizes in [(2, 1), (4, 1), (2, 2)]:
        subject = Subject(*sizes, is_sharded=True)
        set_gradients(subject.bare, subject.check_step(partial(Batch, experts=(0, 1, 3))))
        wanted = nn.utils.clip_grad_norm_(subject.bare.parameters(), 0.01)
        assert torch.allclose(subject.model.clip_grad_norm_(0.01), wanted, rtol=1e-12)
        subject.grid.assert_gradients(subject.raw, gradients_of(subject.bare))


@in_ranks(4)
def test_a_partial_gradient_counts_once_if_its_unit_is_served_while_it_is_summed(rank, world):
    """A replica that runs a layer twice has one more collective, so its peer gets ahead by one."""
    subject = Subject(1, 2, is_sharded=True)
    subject.check_step(lambda at: Batch(at, denses=(0, 0) if at else (0,), mixtures=()))


class Exchanging(nn.Linear):
    def forward(self, group, before=lambda: None):
        before()
        ranks = torch.tensor(dist.get_rank())
        dist.all_reduce(ranks, group=group)
        assert ranks == sum(dist.get_process_group_ranks(group))
        return super().forward(torch.ones(2)).sum()


@in_ranks(4)
def test_a_replayed_collective_waits_for_no_rank_outside_its_group(rank, world):
    model, group = fully_shard(Exchanging(2, 2), mesh=device_mesh()), grid(2, 1).tokens.get_group()
    store = dist.distributed_c10d._get_default_store()
    for _ in range(3):
        model(group).backward()

    def wait_for_other_group():
        while rank == 3 and not store.check(["issued 0"]):
            time.sleep(0.01)

    with model.register_forward_hook(lambda *_: store.set(f"issued {rank}", ""), prepend=True):
        model(group, wait_for_other_group).backward()


@pytest.mark.slow
@in_ranks(6)
def test_only_some_ranks_may_change_their_groups(rank, world):
    """The requests then stay equal, and ranks 0 and 1 cannot see that the recording is wrong."""
    model = fully_shard(Exchanging(2, 2), mesh=device_mesh())
    ways = [[[0, 1], [2, 3], [4, 5]], [[0, 1], [2, 4], [3, 5]]]
    groups = [dist.new_subgroups_by_enumeration(way)[0] for way in ways]
    for way in [0, 1, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]:
        model(groups[way]).backward()
    assert model.bias.grad.full_tensor().tolist() == [12, 12]
