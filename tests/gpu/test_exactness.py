"""Every scenario of the CPU tests, on a device."""

import json
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from emulator.counters import assert_no_faults
from flexreduce import FlexDDP
from gpu.devices import GLOO, PATIENCE, TWO_RANKS, Setup, needs_cuda, on_devices
from support import cases, hard_cases
from support.marks import slow
from support.oracle import TINY_BUCKETS, cases_in, train

pytestmark = needs_cuda
CASES = {case.name: case for case in cases_in(cases) + cases_in(hard_cases)}
BATCH_SIZE = 28
SECONDS_PER_SCENARIO = 2


def train_each(names, folder, rank, world):
    torch.set_default_dtype(torch.float64)
    Path(folder, "started").touch()
    for name in names:
        digests, _ = train(CASES[name], rank, world, wrap=partial(FlexDDP, **TINY_BUCKETS))
        assert_no_faults()
        Path(folder, f"{name}.{rank}").write_text(json.dumps(digests))
        torch.distributed.all_reduce(done := torch.ones(()))
        done.item()  # No rank goes on until all have passed, so a failure has one scenario.


@cache
def outcomes(setup, batch):
    """For each scenario of a batch, every rank's digests or the failure.

    Starting CUDA takes longer than a scenario, so a batch shares its ranks until one fails.
    """
    results, remaining = {}, list(CASES)[batch * BATCH_SIZE :][:BATCH_SIZE]
    with tempfile.TemporaryDirectory() as folder:
        while remaining:
            failure, patience = None, PATIENCE + SECONDS_PER_SCENARIO * len(remaining)
            try:
                on_devices(partial(train_each, remaining, folder), setup, deadline=patience)
            except AssertionError as error:
                failure = error
            while (
                remaining and len(files := [*Path(folder).glob(f"{remaining[0]}.*")]) == setup.world
            ):
                results[remaining.pop(0)] = [json.loads(file.read_text()) for file in files]
            if failure and not Path(folder, "started").exists():  # No rank could start.
                return dict.fromkeys(remaining, failure)
            if failure:
                results[remaining.pop(0) if remaining else next(reversed(results))] = failure
    return results


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setup", [TWO_RANKS, slow(GLOO)], ids=str)
def test_a_scenario_is_exact(setup, name):
    outcome = outcomes(setup, list(CASES).index(name) // BATCH_SIZE)[name]
    if isinstance(outcome, AssertionError):
        pytest.fail(str(outcome), pytrace=False)
    assert outcome == outcome[:1] * setup.world, "the ranks' gradients differ in their bits"


def train_changing_graphs(rank, world):
    torch.set_default_dtype(torch.float64)
    chosen = (cases.reentrant_layerdrop, hard_cases.hook_runs_a_backward_on_a_sent_layer)
    return [train(case, rank, world, 4, partial(FlexDDP, **TINY_BUCKETS))[0] for case in chosen]


def test_eight_ranks_are_exact():
    digests = on_devices(train_changing_graphs, Setup("nccl", 8))
    assert digests == digests[:1] * 8
