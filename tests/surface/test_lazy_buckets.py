import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from flexreduce import FlexDDP, PeerBackwardError
from support.cases import Net, batch, mse
from support.faults import step_that_calls
from support.oracle import Subject, plain_step, with_lazy_buckets
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals

BALLAST_MB = 64


@pytest.fixture(autouse=True)
def on_the_process_group(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def ballasted():
    net = Net()
    net.ballast = nn.Parameter(torch.ones(BALLAST_MB * 2**20 // 8))
    return net


def train_once(subject, step_of=plain_step):
    with subject.raw.stem.register_forward_hook(lambda *io: io[2] + subject.raw.ballast.sum() * 0):
        subject.run(step_of)


@pytest.mark.parametrize("variant", ["eager", "lazy", "own-gradients", "comm-hook", "failed"])
def test_buckets_take_no_memory_between_steps_or_during_forward(variant):
    def body(rank, world):
        wrapper = FlexDDP if variant == "eager" else with_lazy_buckets
        views = variant != "own-gradients"
        subject = Subject(rank, world, ballasted, wrapper, gradient_as_bucket_view=views)
        if variant == "comm-hook":
            subject.model.register_comm_hook(None, allreduce_hook)
        before = resident_megabytes()
        for _ in range(3):
            train_once(subject)
            subject.raw.zero_grad()
        if variant == "failed":
            with pytest.raises((PeerBackwardError, ZeroDivisionError)):
                train_once(subject, step_that_calls(lambda: 1 / 0))
            subject.raw.zero_grad()
        subject.model(batch())
        for _ in range(20):  # Gloo's thread lets go of a tensor a moment after its work is done.
            time.sleep(0.1 * (resident_megabytes() - before > BALLAST_MB / 2))
        return resident_megabytes() - before

    for grown in run_ranks(body):
        assert (grown > BALLAST_MB / 2) == (variant == "eager"), grown


def test_a_gradient_that_stays_keeps_its_bucket_and_one_that_is_held_keeps_its_values():
    def body(rank, world):
        subject = Subject(rank, world, wrapper=with_lazy_buckets)
        subject.check_steps()
        weight = subject.raw.stem[0].weight
        address = weight.grad.data_ptr()
        subject.raw.zero_grad(set_to_none=False)
        mse(subject.model(batch())).backward()
        assert weight.grad.data_ptr() == address
        held = []
        for step in range(5):
            held.append((weight.grad, weight.grad.clone()))
            subject.raw.zero_grad()
            subject.run(step=step)
        assert all(torch.equal(*pair) for pair in held)

    run_ranks(body)
