from functools import partial

import pytest

from flexreduce import SyncError
from gpu.devices import TWO_RANKS, host_never_waits, needs_cuda, on_devices
from streams import scenarios
from streams.rig import Rig

pytestmark = needs_cuda


@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_device_work_is_ordered_and_exact(scenario):
    on_devices(scenario, TWO_RANKS)


def train_on_side_streams(step_of, rank, world):
    rig = Rig(rank, world, scenarios.SIDE_STREAMS)
    with host_never_waits():
        for step in range(12):
            rig.run(step_of, step)
            rig.raw.zero_grad()


@pytest.mark.parametrize("step_of", [scenarios.dense, scenarios.changing, scenarios.late])
def test_the_host_never_waits_for_the_device_in_a_step(step_of):
    on_devices(partial(train_on_side_streams, step_of), TWO_RANKS)


def move_a_layer_during_forward(rank, world):
    rig = Rig(rank, world)
    rig.raw.register_forward_hook(lambda stack, *_: stack.layers[2].cpu() and None)
    with pytest.raises(SyncError, match=r"'layers.2.\w+' was float64 on cuda:\d.*Place layers"):
        rig.run(scenarios.dense, 0)


def test_a_parameter_moved_during_forward_is_named():
    on_devices(move_a_layer_during_forward, TWO_RANKS)
