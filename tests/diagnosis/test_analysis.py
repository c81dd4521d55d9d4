"""The arithmetic of `diagnose()`, on made-up jobs whose true times are known."""

import random

import pytest
import torch

from flexreduce import RoundStats, Stats
from flexreduce._diagnose.advice import choose_advice, wrapper_remedies
from flexreduce._diagnose.analysis import PHASES, RankRecord, Step, analyse

LINK = 0.02


def job(world, work, meets_before_forward=False, link=LINK, steps=32):
    """`work(rank, step)` gives a rank's seconds in each phase."""
    records = [RankRecord(rank, f"node{rank // 8}", {}) for rank in range(world)]
    for at in range(steps):
        works = [work(rank, at) for rank in range(world)]
        start = max(each[0] for each in works)
        early = [(start - each[0]) * meets_before_forward for each in works]
        ends = [sum(each) + wait for each, wait in zip(works, early, strict=True)]
        last = max(ends)
        for record, each, wait, end in zip(records, works, early, ends, strict=True):
            record.steps[at] = Step(each, [wait, 0, last - end + link])
    return records


def noisy(dice, spread=0.02):
    return [seconds * dice.uniform(1 - spread, 1 + spread) for seconds in (0.01, 0.03, 0.06)]


@pytest.mark.parametrize("world", [2, 8, 256])
@pytest.mark.parametrize("every", [1, 4, 10])
def test_a_straggler_is_found_even_if_it_is_slow_only_now_and_then(world, every):
    for seed in range(6):
        dice = random.Random(seed)
        slow, phase = dice.randrange(world), seed % 3

        def work(rank, step, dice=dice, slow=slow, phase=phase):
            seconds = noisy(dice)
            seconds[phase] += 0.03 * every * (rank == slow and step % every == 0)
            return seconds

        found, _ = analyse(job(world, work, meets_before_forward=seed >= 3))
        assert (found.slowest_rank, found.slowest_phase) == (slow, PHASES[phase])
        assert found.slowest_host == f"node{slow // 8}"
        assert found.communication_seconds == pytest.approx(LINK)


def test_a_slow_host_is_named_by_one_of_its_ranks():
    dice = random.Random(0)
    records = job(16, lambda rank, _: [each * (1 + 0.5 * (rank >= 8)) for each in noisy(dice)])
    found, _ = analyse(records)
    assert found.slowest_host == "node1" and "7 more are nearly as slow" in str(found)
    assert sorted([found.slowest_rank, *found.nearly_as_slow]) == list(range(8, 16))
    assert found.slowest_extra_seconds == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("pauses", [1, 4])
def test_long_pauses_of_any_rank_do_not_hide_a_steady_straggler(pauses):
    records = job(4, lambda rank, at: [5 * (rank == at < pauses), 0.1 + 0.05 * (rank == 2), 0.1])
    assert analyse(records)[0].slowest_rank == 2


@pytest.mark.parametrize("world", [2, 8])
def test_ranks_that_draw_their_own_layers_are_hardly_ever_blamed(world):
    dice = random.Random(0)

    def work(rank, step):
        layers = sum(dice.random() < 0.5 for _ in range(8))
        return [0.002, 0.01 * layers, 0.02 * layers]

    blamed = [analyse(job(world, work))[0].slowest_rank is not None for _ in range(100)]
    assert sum(blamed) <= 2


@pytest.mark.parametrize("meets_before_forward", [False, True])
def test_two_stragglers_in_different_phases_are_not_taken_for_the_network(meets_before_forward):
    records = job(
        4, lambda rank, _: [0.1 * (rank == 1), 0.1, 0.1 * (rank == 2)], meets_before_forward
    )
    assert analyse(records)[0].communication_seconds == pytest.approx(LINK)


def test_a_slow_broadcast_is_not_taken_for_waiting():
    sender, receiver = Step([0, 1, 1], [0, 0, 3]), Step([0, 1, 1], [2, 0, 1])
    found, _ = analyse([RankRecord(0, "a", {5: sender}), RankRecord(1, "b", {5: receiver})])
    assert (found.communication_seconds, found.waiting_seconds) == (3, 0)


def test_only_steps_that_every_rank_has_timed_count():
    records = job(2, lambda *_: [0, 1, 1], steps=5)
    del records[0].steps[0], records[1].steps[4]
    assert analyse(records)[0].steps == 3


@pytest.mark.parametrize(
    ("link", "transport", "dtype", "overlap_off", "expected"),
    [
        (0.001, "process_group", torch.float32, None, "No change"),
        (0.5, "process_group", torch.float32, None, "reduce_dtype=torch.bfloat16"),
        (0.5, "process_group", torch.bfloat16, None, "most: synchronise less often"),
        (0.5, "comm_hook", torch.float32, None, "most: synchronise less often"),
        (0.5, "process_group", torch.float32, "of this", "because of this"),
    ],
)
def test_the_advice_fits_the_job(link, transport, dtype, overlap_off, expected):
    found, by_phase = analyse(job(2, lambda *_: [0.01, 0.1, 0.2], link=link))
    nothing = RoundStats(*[0] * 8)
    stats = Stats(9, nothing, nothing, transport, "aten", overlap_off)
    assert expected in choose_advice(found, by_phase, [wrapper_remedies(stats, dtype, False)] * 2)
