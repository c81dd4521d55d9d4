"""Failures on a device, where backward runs on autograd's own thread and collectives are queued."""

import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from flexreduce import PeerBackwardError
from gpu.devices import TWO_RANKS, needs_cuda, on_devices
from support.faults import step_that_calls
from support.launch import environment_with, run
from support.oracle import Subject

pytestmark = needs_cuda


def retry_after_failures(rank, world):
    def run_out():
        raise torch.OutOfMemoryError("scripted")

    subject = Subject(rank, world)
    subject.check_steps()
    for attempt in range(30):
        if rank == 0:
            time.sleep(0.01)  # Rank 1's round has to wait for this rank before it can end.
        try:
            subject.run(step_that_calls(run_out))
        except (PeerBackwardError, torch.OutOfMemoryError):
            dist.all_reduce(votes := torch.ones(()))
            subject.raw.zero_grad(set_to_none=attempt % 2 == 0)
        assert votes.item() == world
        del votes
        assert not any(p.grad is not None and p.grad.any() for p in subject.raw.parameters())
    subject.check_steps()


def test_a_failed_round_has_ended_when_the_exception_arrives():
    on_devices(retry_after_failures, TWO_RANKS)


@pytest.mark.parametrize(
    ("fault", "ending", "error"),
    [
        ("drops-wrapper", "destroy", "RankLostError"),
        ("dies", "exit", "RankLostError"),
        ("stalls", "destroy", "KeyboardInterrupt"),
    ],
)
def test_a_job_ends_promptly_with_collectives_in_flight(fault, ending, error, tmp_path):
    def command(rank):
        return [
            sys.executable,
            "-m",
            "gpu.ending_job",
            str(rank),
            tmp_path / "store",
            fault,
            ending,
        ]

    peer = subprocess.Popen(command(1), env=environment_with())
    try:
        output = run(*command(0), deadline=200)
    finally:
        peer.kill()
        peer.wait()
    assert f"caught {error}" in output and "the device answers 1.0" in output, output
