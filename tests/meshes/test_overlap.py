"""Buckets leave during backward beside collectives on smaller groups, and in one order."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from meshes.model import Batch, Subject, grid
from meshes.order import CollectiveLog
from sharded.oracle import in_ranks
from support.cases import batch, mse
from support.oracle import Subject as PlainSubject


@pytest.fixture(autouse=True)
def no_shared_memory(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")


def check_overlap(subject, batch_of):
    for _ in range(7):
        subject.check_step(batch_of)
    with CollectiveLog() as log:
        subject.check_step(batch_of)
    log.assert_one_order()
    stats = subject.model.stats()
    assert stats.overlap_off is None and stats.last.bytes_repaired == 0
    assert stats.last.buckets_launched_early >= stats.last.buckets_launched / 3, stats.last


@pytest.mark.slow
@in_ranks(4)
def test_beside_experts_whose_groups_run_different_layers(rank, world):
    check_overlap(Subject(), lambda at: Batch(at, mixtures=[(0, 1, 2), (0, 1)][at // 2]))


@in_ranks(4)
def test_beside_a_ring_of_sends(rank, world):
    check_overlap(Subject(), lambda at: Batch(at, has_ring=True, experts=(at, 1)))


@in_ranks(4)
def test_beside_tensor_parallel_layers_that_each_replica_drops_by_itself(rank, world):
    def batch_of(at):
        return Batch(at, denses=[(0, 1, 2), (0, 1)][at])

    check_overlap(Subject(2, 2), batch_of)
    check_overlap(Subject(1, 2, device_mesh=grid(1, 2).mesh["dp"]), batch_of)


@pytest.mark.slow
@in_ranks(3)
def test_a_collective_that_gets_two_times_holds_buckets_for_a_while(rank, world):
    """Rank 1 is in both groups, and only it counts both collectives."""
    groups, subject = [dist.new_group(pair) for pair in ([0, 1], [1, 2])], PlainSubject(rank, world)

    def communicate(crosses, _):
        for group in groups[: 1 + crosses]:
            if isinstance(group, dist.ProcessGroup):
                dist.all_reduce(torch.ones(1), group=group)

    def run(crosses, layer, x):
        if layer is subject.raw.layers[1]:
            x.register_hook(partial(communicate, crosses))
        return layer(x)

    held = []
    for step in range(80):
        mse(subject.model(batch(), run=partial(run, step == 5))).backward()
        held.append(subject.model.stats().overlap_off is not None)
    assert held[1:] == [False] * 5 + [True] * 63 + [False] * 11
    assert subject.model.stats().last.buckets_launched_early > 0
    subject.check_steps()


@in_ranks(4)
def test_a_collective_on_the_group_that_sums_experts_holds_buckets(rank, world):
    subject = Subject()
    group = subject.grid.replicas.get_group()
    subject.raw.layers[1].dense.gain.register_hook(
        lambda _: dist.all_reduce(torch.ones(1), group=group)
    )
    for _ in range(3):
        subject.check_step()
    assert "other collectives" in subject.model.stats().overlap_off


@in_ranks()
def test_the_log_notices_two_orders(rank, world):
    groups = [dist.new_group(), dist.new_group()]
    with CollectiveLog() as log:
        calls = [
            partial(dist.all_reduce, group=groups[0]),
            partial(dist.broadcast, src=0, group=groups[1]),
        ]
        works = [call(torch.ones(1), async_op=True) for call in calls[:: 1 - 2 * rank]]
    for work in works:
        work.wait()
    with pytest.raises(AssertionError, match="would deadlock"):
        log.assert_one_order()
