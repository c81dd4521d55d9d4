"""What travels on the process group, in how many collectives, and when they can start."""

import multiprocessing
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn

from flexreduce import FlexDDP
from support.cases import Net, batch, mse, no_sync
from support.oracle import Subject, assert_gradients
from support.ranks import run_ranks

SIZE = 2000


@pytest.fixture(autouse=True)
def on_the_process_group(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")


class Vectors(nn.Module):
    """They fit in one bucket, and a gap of one is worth skipping."""

    def __init__(self):
        super().__init__()
        self.values = nn.ParameterList(torch.randn(SIZE) for _ in range(48))

    def forward(self, chosen):
        return sum((self.values[at] * torch.randn(SIZE)).sum() for at in chosen)


def choosing(choose):
    return lambda model, raw, rank, step: model(choose(rank, step)).backward()


def elements_by_collective(subject, step_of, step=0):
    subject.raw.zero_grad()
    expected = subject.expected(step_of, step)
    with torch.profiler.profile(record_shapes=True) as profile:
        subject.run(step_of, step)
    assert_gradients(subject.raw, expected)
    events = [event for event in profile.events() if event.name.startswith("gloo:")]
    return [(event.name.removeprefix("gloo:"), event.input_shapes[0][0]) for event in events]


def collectives(choose, world):
    def body(rank, world):
        subject = Subject(rank, world, Vectors, bucket_cap_mb=0.9)
        subject.check_steps(6, choosing(choose))
        return elements_by_collective(subject, choosing(choose), 6), subject.model.stats().last

    return run_ranks(body, world)[0]


def totals(calls):
    counts = Counter()
    for name, elements in calls:
        counts[name] += elements // SIZE
    return dict(counts)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("moves", [0, 1], ids=["fixed", "rotating"])
def test_a_gradient_that_one_rank_has_is_broadcast(moves, world):
    def choose(rank, step):
        own = 10 * ((rank + moves * step) % world)
        return [*range(own, own + 4), 47]

    calls, last = collectives(choose, world)
    assert totals(calls) == {"broadcast": 4 * world, "all_reduce": 1}
    assert (last.bytes_repaired, last.host_messages) == (0, 1 + moves)


@pytest.mark.parametrize("spread", [0, 1], ids=["same on all ranks", "each rank its own"])
def test_a_bucket_with_many_gaps_takes_four_collectives_at_most(spread):
    calls, _ = collectives(lambda rank, _: range(spread * rank, 48, 6), world=5)
    assert len(calls) <= 4
    assert totals(calls) == ({"broadcast": 24, "all_reduce": 16} if spread else {"all_reduce": 8})


def test_gloo_does_not_broadcast_among_many_ranks():
    calls, _ = collectives(lambda rank, _: range(4 * rank, 4 * rank + 4), world=9)
    assert totals(calls) == {"all_reduce": 36}


@pytest.mark.parametrize("surprise", ["in the graph", "accumulated", "left from the last step"])
def test_a_second_holder_that_the_plan_does_not_know_is_repaired(surprise):
    own = choosing(lambda rank, _: range(10 * rank, 10 * rank + 4))

    def step_of(model, raw, rank, step):
        if surprise == "in the graph":
            model([0, 1, 10, 11]).backward()
        elif surprise == "accumulated":
            with no_sync(model, raw):
                own(model, raw, 1 - rank, step)
            own(model, raw, rank, step)
        else:
            own(model, raw, rank, step)
            own(model, raw, rank, step)

    def body(rank, world):
        subject = Subject(rank, world, Vectors, bucket_cap_mb=0.9)
        subject.check_steps(6, own)
        subject.check_steps(1, step_of)
        assert subject.model.stats().last.bytes_repaired > 0
        subject.check_steps(3, step_of)
        assert subject.model.stats().last.bytes_repaired == 0

    run_ranks(body)


def test_backward_does_not_wait_for_a_slower_ranks_part_of_the_plan():
    has_reached_the_stem = multiprocessing.get_context("fork").Event()

    def changing(model, raw, rank, step):
        mse(model(batch(), path=[(step + rank) % 4])).backward()

    def held_back(model, raw, rank, step):
        loss = mse(model(batch(), path=[rank, 3]))
        if model is not raw and rank == 0:
            raw.stem[0].weight.register_hook(lambda _: has_reached_the_stem.set())
        elif model is not raw:
            assert has_reached_the_stem.wait(20), "rank 0 waited in the middle of backward"
        loss.backward()

    def body(rank, world):
        subject = Subject(rank, world, Net)
        subject.check_steps(4, changing)
        subject.check_steps(1, held_back)
        assert subject.model.stats().last.bytes_repaired == 0

    run_ranks(body, 3)


def test_equal_graphs_launch_at_the_same_points_however_late_a_rank_is():
    def body(rank, world):
        subject = Subject(rank, world, Net)
        for weight in (each for each in subject.raw.parameters() if each.dim() == 2):
            weight.register_hook(torch.profiler.record_function("gradient")(lambda _: None))

        def step_of(model, raw, rank, step):
            loss = mse(model(batch(), path=[step % 4, (step + 1) % 4]))
            time.sleep(0.3 * rank * (step == 4))
            loss.backward()

        subject.check_steps(4, step_of)
        with torch.profiler.profile() as profile:
            subject.run(step_of, 4)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events if event.name in ("gradient", "flexreduce::launch")]

    punctual, late = run_ranks(body)
    assert punctual == late
    assert "flexreduce::launch" in late[: len(late) - late[::-1].index("gradient")]


def test_the_bits_of_a_late_gradient_do_not_depend_on_when_the_plan_arrives():
    def run(slow_rank):
        def step_of(model, raw, rank, step):
            x = batch().requires_grad_()
            hidden = raw.stem(x)
            hidden.register_hook(lambda _: late.backward())
            late = mse(raw.heads[0](batch()))
            loss = mse(model(hidden, path=[(step + rank) % 4]))
            time.sleep(0.3 * (rank == slow_rank and step == 4))
            loss.backward()

        def body(rank, world):
            subject = Subject(rank, world, Net)
            subject.check_steps(4, step_of)
            subject.run(step_of, 4)
            return [each.grad.tolist() for each in subject.raw.heads.parameters()]

        return run_ranks(body, 3)

    assert run(slow_rank=0) == run(slow_rank=1)


def cached_loss(chunks_at):
    """As sentence-transformers' cached losses: a hook runs a backward for each chunk."""

    def step_of(model, raw, rank, step):
        chunks = [batch() for _ in range(chunks_at(rank, step))]
        with torch.no_grad():
            embeddings = [model(chunk) for chunk in chunks]
        loss = torch.cat([each.requires_grad_() for each in embeddings]).logsumexp(0).sum()
        gradients = torch.autograd.grad(loss, embeddings)

        @torch.enable_grad()
        def run_chunks(scale):
            for chunk, gradient in zip(chunks, gradients, strict=True):
                (model(chunk) * gradient * scale).sum().backward()

        cached = loss.detach().requires_grad_()
        cached.register_hook(run_chunks)
        cached.backward()

    return step_of


def test_a_cached_loss_overlaps_its_last_chunk_and_is_exact_when_the_chunks_change(transport):
    def body(rank, world):
        subject = Subject(rank, world, Net)
        subject.check_steps(4, cached_loss(lambda rank, _: 2 + rank))
        stats = subject.model.stats()
        assert stats.rounds == 4 and stats.overlap_off is None
        assert stats.last.buckets_launched_early >= stats.last.buckets_launched - 2 > 0
        assert stats.total.bytes_repaired == 0
        subject.check_steps(12, cached_loss(lambda rank, step: [4, 1, 3, 2][(step + rank) // 4]))

    run_ranks(body)


def test_a_rank_with_a_wrapper_of_its_own_keeps_all_ranks_from_starting_in_an_inner_backward():
    def body(rank, world):
        alone = dist.new_group([0])
        probe = FlexDDP(Net(), process_group=alone) if rank == 0 else None  # noqa: F841
        subject = Subject(rank, world, Net)
        subject.check_steps(4, cached_loss(lambda *_: 2))
        assert subject.model.stats().last.buckets_launched_early == 0

    run_ranks(body)
