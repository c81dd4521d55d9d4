"""Seeded whole jobs, in which Join, failures, several wrappers and the rest meet at random."""

from collections import Counter

import pytest

from jobs import check, draw
from sharded.oracle import needs_support
from support.marks import slow

SEEDS_PER_TEST = 10


@pytest.mark.parametrize("first_seed", [0, *map(slow, range(10, 60, SEEDS_PER_TEST))])
def test_every_step_is_exact_or_raises_as_documented(first_seed):
    seeds = range(first_seed, first_seed + SEEDS_PER_TEST)
    endings = sum(map(check.check_job, seeds), Counter())
    assert endings["exact"] > endings["failed"] > 0


@needs_support
@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 60))], ids=str)
def test_sharded_jobs(seeds):
    check.check_sharded_jobs(seeds)


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 30))], ids=str)
def test_jobs_on_meshes(seeds):
    check.check_mesh_jobs(seeds)


@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 90))], ids=str)
def test_jobs_with_accumulate(seeds):
    check.check_step_jobs(seeds)


def test_the_sample_has_every_ending():
    phases = [phase for seed in range(60) for phase in draw.draw_job(seed).phases]
    endings = {step.ending for phase in phases for step in phase.steps}
    assert endings == {"exact", "exact or late", "refused", "failed", "failed or late", "lost"}


def test_a_wrong_divisor_is_noticed(monkeypatch):
    average = check.average
    monkeypatch.setattr(check, "average", lambda stacks, divisor: average(stacks, divisor + 1))
    with pytest.raises(AssertionError, match="not the mean"):
        check.check_job(0)
