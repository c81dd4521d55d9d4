"""A share of the seeded random jobs, replicated and sharded, over NCCL."""

from collections import Counter
from functools import partial

import pytest

from gpu.devices import Setup, needs_cuda, on_devices
from jobs.check import check_job, check_mesh_jobs, check_sharded_jobs, check_step_jobs, on_cards
from sharded.oracle import needs_support
from sharded.test_random_programs import SEEDS, run_program
from support.marks import slow

pytestmark = needs_cuda


@pytest.mark.parametrize("first_seed", [0, slow(10)])
def test_every_step_is_exact_or_raises_as_documented(first_seed):
    seeds = range(first_seed, first_seed + 10)
    endings = sum((check_job(seed, on_cards) for seed in seeds), Counter())
    assert endings["exact"] > endings["failed"] > 0


@needs_support
@pytest.mark.parametrize("seed", [*map(slow, SEEDS[:6]), *SEEDS[6:]])
def test_random_sharded_program(seed):
    on_devices(partial(run_program, seed), Setup("nccl", 2 + seed % 3))


@needs_support
def test_sharded_jobs():
    check_sharded_jobs(range(0, 18, 3), on_cards)


@pytest.mark.parametrize("seeds", [range(1), slow(range(1, 20))], ids=str)
def test_jobs_on_meshes(seeds):
    check_mesh_jobs(seeds, on_cards)


@pytest.mark.parametrize("seeds", [range(0, 15, 3), slow(range(15, 45))], ids=str)
def test_jobs_with_accumulate(seeds):
    check_step_jobs(seeds, on_cards)
