import pytest
import torch

from flexreduce import SyncError
from streams import scenarios
from streams.rig import Rig, device
from support.ranks import run_ranks

PATIENT = {"timeout": 300, "deadline": 300}  # The first test compiles the device.


@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_device_work_is_ordered_and_exact(scenario):
    run_ranks(scenario, **PATIENT)


@pytest.mark.parametrize("step_of", [scenarios.dense, scenarios.changing, scenarios.late])
def test_the_host_never_waits_for_the_device_in_a_step(step_of):
    def body(rank, world):
        rig = Rig(rank, world, scenarios.SIDE_STREAMS)
        before = rig.sim.host_waits()
        rig.check_steps(step_of, 12)
        assert rig.sim.host_waits() == before
        torch.ones((), device="sim:0").item()
        assert rig.sim.host_waits() == before + 1

    run_ranks(body, **PATIENT)


def test_a_parameter_moved_during_forward_is_named():
    def body(rank, world):
        rig = Rig(rank, world)
        rig.raw.register_forward_hook(lambda stack, *_: stack.layers[2].to("sim:1") and None)
        with pytest.raises(SyncError, match=r"'layers.2.\w+' was float64 on sim:0.*Place layers"):
            rig.run(scenarios.dense, 0)

    run_ranks(body, **PATIENT)


def test_the_checker_sees_a_race_and_an_early_free():
    def body(rank, world):
        sim = device()
        values = torch.ones(4, device="sim:0")
        sim.switch_to(1)
        values.sum()
        del values
        return sim.races()

    expected = {"read on stream 1 while stream 0 writes", "freed on stream 0 while stream 1 reads"}
    assert run_ranks(body, world=1, **PATIENT) == [expected]
