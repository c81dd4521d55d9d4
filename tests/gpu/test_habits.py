"""The habits of tests/habits that move gradients in another way, with the device's streams."""

import pytest
import torch

from flexreduce import SyncError
from gpu.devices import TWO_RANKS, keep_stream_busy, needs_cuda, on_devices
from support.cases import batch, mse
from support.oracle import Subject, assert_gradients, plain_step

pytestmark = needs_cuda


def train_into_a_flat_buffer(rank, world):
    subject = Subject(rank, world)
    parameters = list(subject.raw.parameters())
    flat = torch.zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    for step in range(4):
        flat.zero_()
        keep_stream_busy()
        subject.run(plain_step, step)
        expected = subject.expected(plain_step, step)
        assert_gradients(subject.raw, expected)
        means = [expected[name].flatten().cpu() for name, _ in subject.raw.named_parameters()]
        assert torch.allclose(flat.cpu(), torch.cat(means))


def test_a_flat_buffer_receives_the_mean():
    on_devices(train_into_a_flat_buffer, TWO_RANKS)


def with_auxiliary_backward(model, raw, rank, step):
    mse(model(batch(), path=(0, 1))).backward()
    keep_stream_busy()
    mse(raw.layers[2](batch())).backward()


def train_with_an_auxiliary_backward(rank, world):
    Subject(rank, world).check_steps(4, with_auxiliary_backward)


def test_an_auxiliary_backward_is_averaged():
    on_devices(train_with_an_auxiliary_backward, TWO_RANKS)


def step_through_data(parameter):
    parameter.data.sub_(parameter.grad)
    parameter.grad = None


def train_in_a_hook(rank, world):
    subject = Subject(rank, world)
    next(subject.raw.parameters()).register_post_accumulate_grad_hook(step_through_data)
    with pytest.raises(SyncError, match="was changed during backward"):
        subject.run()


def test_an_update_in_a_hook_raises():
    on_devices(train_in_a_hook, TWO_RANKS)
