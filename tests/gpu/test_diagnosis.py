"""`diagnose()` where the host runs ahead, so that only events can show where the time went."""

import time
from functools import partial

import pytest
import torch

from diagnosis.planted import PHASES, Planted, assert_blames, sharded, step
from emulator.counters import count, needs_emulator
from flexreduce import FlexDDP
from gpu.devices import TWO_RANKS, needs_two_cards, on_devices
from sharded.oracle import device_mesh, needs_support

DELAY = 0.15
pytestmark = needs_two_cards  # Ranks that share a card delay each other.


def device_delay():
    """Returns a function that keeps the current stream busy, and not the host."""
    torch.cuda.synchronize()
    start, cycles = time.perf_counter(), 10**8
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    rate = cycles / (time.perf_counter() - start)
    return lambda seconds: torch.cuda._sleep(int(rate * seconds))


def wrap_sharded(module):
    return sharded(module, mesh=device_mesh())


def finished_diagnosis(model):
    torch.ones(1).item()  # diagnose() leaves out the steps that the device has not finished.
    return model.diagnose()


def straggle_in_each_phase(wrap, rank, world):
    spend, found = device_delay(), []
    for phase in PHASES:
        model = wrap(Planted(has_buffers=True, spend=spend))
        for _ in range(7):
            step(model, phase if rank == 1 else None, DELAY, spend)
        found.append(finished_diagnosis(model))
    return found


@pytest.mark.parametrize("wrap", [FlexDDP, pytest.param(wrap_sharded, marks=needs_support)])
def test_a_slow_device_is_named_although_its_host_is_not_slow(wrap):
    first, second = on_devices(partial(straggle_in_each_phase, wrap), TWO_RANKS)
    assert first == second
    for found, phase in zip(first, PHASES, strict=True):
        assert_blames(found, 1, phase, DELAY)


def train_across_a_slow_link(rank, world):
    module = Planted()
    module.ballast = torch.nn.Parameter(torch.zeros(10**8))
    module.register_forward_hook(lambda _, inputs, loss: loss + module.ballast.sum())
    model = FlexDDP(module)
    for _ in range(7):
        step(model)
    return finished_diagnosis(model)


@needs_emulator
def test_a_slow_link_is_seen_although_the_host_never_waits_for_it():
    found, _ = on_devices(train_across_a_slow_link, TWO_RANKS, {"EMULATOR_LINK": "ethernet"})
    seconds_on_the_link = 4 * 10**8 / 10e9
    assert found.communication_seconds > 0.8 * found.step_seconds > 0.7 * seconds_on_the_link, found
    assert found.slowest_rank is None and "reduce_dtype" in found.advice


def run_ahead(rank, world):
    spend, model = device_delay(), FlexDDP(Planted())
    for _ in range(40):
        step(model)
    torch.cuda.synchronize()
    waits = count("host waits")
    step(model)
    rounds = [each.round for each in model.reducer.core.timer.recent_steps()]
    for _ in range(28):
        step(model)
    spend(60)
    found = model.diagnose()
    assert count("host waits") == waits and not torch.cuda.current_stream().query()
    return rounds[-3:], found.step_seconds


@needs_emulator
def test_later_steps_are_sampled_and_nothing_waits_for_the_device():
    for rounds, seconds in on_devices(run_ahead, TWO_RANKS):
        assert rounds == [32, 33, 36] and seconds < 1
