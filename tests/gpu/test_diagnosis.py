"""`diagnose()` where the host runs ahead, so that only events can show where the time went."""

import time
from functools import partial

import pytest
import torch

from diagnosis.planted import PHASES, Planted, assert_blames, sharded, step
from flexreduce import FlexDDP
from gpu.devices import CARDS, TWO_RANKS, on_devices
from gpu.test_sharded import allow_fsdp2s_way_of_freeing
from sharded.oracle import device_mesh, needs_support
from streams import rig

DELAY = 0.15
pytestmark = pytest.mark.skipif(CARDS == 1, reason="ranks that share a card delay each other")
needs_simulation = pytest.mark.skipif(CARDS > 0, reason="only the simulated device can show this")


def device_delay(link_seconds=0):
    """Returns a function that keeps the current stream busy, and not the host."""
    if not CARDS:
        rig.device().time_collectives(link_seconds)
        return rig.device().spend
    torch.cuda.synchronize()
    start, cycles = time.perf_counter(), 10**8
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    rate = cycles / (time.perf_counter() - start)
    return lambda seconds: torch.cuda._sleep(int(rate * seconds))


def wrap_sharded(module):
    allow_fsdp2s_way_of_freeing()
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
    device_delay(link_seconds=DELAY)
    model = FlexDDP(Planted())
    for _ in range(7):
        step(model)
    return finished_diagnosis(model)


@needs_simulation
def test_a_slow_link_is_seen_although_the_host_never_waits_for_it():
    found, _ = on_devices(train_across_a_slow_link, TWO_RANKS)
    assert found.communication_seconds > 0.8 * found.step_seconds > 0.7 * DELAY, found
    assert found.slowest_rank is None and "reduce_dtype" in found.advice


def run_ahead(rank, world):
    model, sim = FlexDDP(Planted()), rig.device()
    for _ in range(40):
        step(model)
    waits, reads = sim.host_waits(), sim.event_reads()
    rounds = [each.round for each in model.reducer.core.timer.recent_steps()]
    for _ in range(14):
        step(model)
    sim.spend(60)
    for _ in range(14):
        step(model)
    found = model.diagnose()
    assert sim.host_waits() == waits and sim.event_reads() > reads
    return rounds[-3:], found.step_seconds


@needs_simulation
def test_later_steps_are_sampled_and_nothing_waits_for_the_device():
    for rounds, seconds in on_devices(run_ahead, TWO_RANKS):
        assert rounds == [32, 33, 36] and seconds < 1


def pose_as_capturing(rank, world):
    model, sim = FlexDDP(Planted()), rig.device()
    for _ in range(3):
        step(model)
    reads = sim.event_reads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            model.reducer, "begin_forward", lambda: model.reducer.core.begin_forward(True)
        )
        step(model)
        step(model)
    assert sim.event_reads() == reads
    for _ in range(3):
        step(model)
    return [each.round for each in model.reducer.core.timer.recent_steps()]


@needs_simulation
def test_no_event_is_read_during_a_capture():
    assert on_devices(pose_as_capturing) == [[2, 3, 7, 8]]
