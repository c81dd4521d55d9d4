"""The user's streams and ours, and steps that must not make the host wait."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from flexreduce import FlexDDP, accumulate
from gpu.devices import (
    GLOO,
    TWO_RANKS,
    Setup,
    host_never_waits,
    keep_stream_busy,
    needs_cuda,
    on,
    on_devices,
)
from support import launch
from support.cases import Net, batch, direct, mse, random_layers, reentrant
from support.oracle import TINY_BUCKETS, Subject, assert_gradients, plain_step

pytestmark = needs_cuda


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        keep_stream_busy()
        return gradient


def train_on_side_streams(rank, world):
    streams = [torch.Stream() for _ in range(3)]

    def on_a_side_stream(layer, x):
        outer = torch.accelerator.current_stream()
        streams.append(side := streams.pop(0))
        side.wait_stream(outer)
        x.record_stream(side)
        with side:
            output = SlowBackward.apply(layer(x))
        outer.wait_stream(side)
        output.record_stream(outer)
        return output

    def step_of(model, raw, rank, step):
        run = direct if model is raw else on_a_side_stream
        mse(model(batch(), path=random_layers() * 2, run=run)).backward()

    with (constructors := torch.Stream()):
        subject = Subject(rank, world)
    torch.accelerator.current_stream().wait_stream(constructors)
    subject.check_steps(8, step_of)


@on(TWO_RANKS, GLOO)
def test_layers_on_side_streams(setup):
    on_devices(train_on_side_streams, setup)


def copy_gradients_on_a_slow_stream(rank, world):
    """As an offloading optimizer does, which lets go of each gradient once its copy is enqueued."""
    subject, side = Subject(rank, world), torch.Stream()
    subject.check_steps()
    main, copies = torch.accelerator.current_stream(), []
    expected = [subject.expected(step=step) for step in range(3)]
    for step in range(3):
        subject.raw.zero_grad()
        subject.run(step=step)
        side.wait_stream(main)
        with side:
            for _ in range(20):
                keep_stream_busy()
            copies.append([parameter.grad.clone() for parameter in subject.raw.parameters()])
        for parameter in subject.raw.parameters():
            parameter.grad.record_stream(side)
    main.wait_stream(side)
    for copied, means in zip(copies, expected, strict=True):
        for parameter, gradient in zip(subject.twin.parameters(), copied, strict=True):
            gradient.record_stream(main)
            parameter.grad = gradient
        assert_gradients(subject.twin, means)


def pass_gradients_to_collectives(rank, world):
    """The backend tells the allocator of its own stream, without calling `record_stream`."""
    subject = Subject(rank, world)
    subject.check_steps()
    gradients = [parameter.grad for parameter in subject.raw.parameters()]
    means = [gradient.clone() for gradient in gradients]
    handles = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
    for handle, gradient, mean in zip(handles, gradients, means, strict=True):
        handle.wait()
        assert torch.equal(gradient, world * mean)
        if dist.get_backend() == "nccl":  # Gloo sends no CUDA tensors.
            dist.recv(gradient.zero_(), 0) if rank else dist.send(gradient, 1)
        gathered = [torch.empty_like(mean) for _ in range(world)]
        dist.all_gather(gathered, gradient)
        assert all(torch.equal(each, world * mean) for each in gathered)
    subject.check_steps()


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_other_streams_may_use_a_gradient(allocator):
    """torch chooses its allocator when it is imported, so this needs a process of its own."""
    chosen = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    assert f"passed with {allocator}" in launch.run(sys.executable, __file__, env=chosen)


def train_after_moving_to_the_card(rank, world):
    """The wrapper still packs large gradients one by one, as it chose to for the CPU."""
    with torch.device("cpu"):
        model = FlexDDP(nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(3))))
    model.cuda()
    for _ in range(5):
        model.zero_grad()
        model(torch.randn(2, 200)).sum().backward()


def test_a_model_that_was_wrapped_on_the_cpu_has_no_race():
    on_devices(train_after_moving_to_the_card, GLOO, {"FLEXREDUCE_SHM": "0"})


def train_without_waiting(rank, world):
    model = FlexDDP(Net(), **TINY_BUCKETS)

    def train(steps):
        for step in steps:
            model.zero_grad()
            mse(model(batch(), path=[(step + rank) % 4, 0], run=reentrant)).backward()

    train(range(2))
    with host_never_waits():
        train(range(2, 12))
        for step in range(4):
            model.zero_grad(set_to_none=step < 2)
            for rows in accumulate(model, [batch()] * ((step + rank) % 3), weight=len):
                mse(model(rows)).backward()


def test_a_step_never_synchronises_the_device():
    on_devices(train_without_waiting, TWO_RANKS)


def replay_a_captured_step(rank, world):
    torch.set_default_dtype(torch.float64)
    rows, side, reader = batch(), torch.cuda.Stream(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        subject = Subject(rank, world)
        for _ in range(11):
            subject.raw.zero_grad()
            subject.model(rows).square().sum().backward()
    subject.raw.stem[0].weight.grad.record_stream(reader)  # A capture cannot wait for this stream.
    torch.cuda.current_stream().wait_stream(side)
    subject.raw.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        subject.model(rows).square().sum().backward()

    def step_of(model, raw, rank, step):
        if model is raw:
            return model(batch()).square().sum().backward()
        rows.copy_(batch())
        return graph.replay()

    for step in range(3):
        subject.run(step_of, step)
        assert_gradients(subject.raw, subject.expected(step_of, step))
    subject.check_steps(2, plain_step)


def test_a_whole_step_is_captured_in_a_graph():
    on_devices(replay_a_captured_step, TWO_RANKS)


if __name__ == "__main__":
    on_devices(copy_gradients_on_a_slow_stream, Setup("gloo", 1))
    # The NCCL backend of torch 2.16 does not work with cudaMallocAsync.
    on_devices(pass_gradients_to_collectives, GLOO if torch.__version__ >= "2.15" else TWO_RANKS)
    print("passed with", torch.cuda.get_allocator_backend())
