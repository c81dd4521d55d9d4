"""Gradients that go into their buckets as they arrive: under `no_sync`, and in place of a cast."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from flexreduce import FlexDDP
from support.cases import Net, batch, mse, narrow
from support.oracle import Subject, assert_gradients, mean_gradients, run_step
from support.ranks import run_ranks


def addresses_of(module):
    return [parameter.grad.data_ptr() for parameter in module.parameters()]


@pytest.mark.parametrize("how", [{}, {"run": narrow}], ids=["plain", "cast"])
def test_no_sync_accumulates_the_local_gradient_in_the_bucket(how, transport):
    def micro_batch(model, raw, rank, step):
        mse(model(batch(), **how)).backward()

    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps(3, micro_batch)
        in_buckets = addresses_of(subject.raw)
        subject.raw.zero_grad()
        for step in range(3):
            with subject.model.no_sync():
                subject.run(micro_batch, step)
            run_step(micro_batch, subject.twin, subject.twin, rank, step)
            assert addresses_of(subject.raw) == in_buckets
            for ours, local in zip(
                subject.raw.parameters(), subject.twin.parameters(), strict=True
            ):
                assert torch.equal(ours.grad, local.grad)

    run_ranks(body)


def test_gradients_that_are_collected_under_no_sync_keep_their_values(transport):
    def micro_batch(model, raw, rank, step):
        mse(model(batch(), run=narrow)).backward()

    def body(rank, world):
        subject, collected = Subject(rank, world), []
        subject.check_steps(2)
        for step in range(4):
            subject.raw.zero_grad()
            with subject.model.no_sync():
                subject.run(micro_batch, step)
            collected.append([parameter.grad for parameter in subject.raw.parameters()])
        subject.check_steps(2, micro_batch)
        for step, gradients in enumerate(collected):
            expected = subject.expected(micro_batch, step, ranks=[rank])
            assert all(map(torch.equal, gradients, expected.values()))

    run_ranks(body)


@pytest.mark.parametrize("is_plan_late", [False, True])
def test_a_kept_gradient_moves_a_bucket_that_is_partly_packed(is_plan_late, monkeypatch):
    """The old gradient is that of a layer which rank 0 skips, so its slot is written last."""
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")

    def step_of(model, raw, rank, step):
        if rank == is_plan_late and model is not raw:
            time.sleep(0.1)
        path = [0, 1, 2, 3] if rank else [0, 1 + step % 2, 3]
        mse(model(batch(), path=path, run=narrow)).backward()

    def body(rank, world):
        subject, kept = Subject(rank, world, bucket_cap_mb=0.002), []
        for step in range(6):
            subject.raw.zero_grad()
            subject.run(step_of, step)
            assert_gradients(subject.raw, subject.expected(step_of, step))
            gradient = subject.raw.layers[1 + step % 2][0].weight.grad
            kept.append((gradient, gradient.clone()))
        assert all(torch.equal(*pair) for pair in kept)

    run_ranks(body)


class WideningCasts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and result.itemsize > args[0].itemsize:
            self.shapes.append(result.shape)
        return result


def test_autocast_gives_the_same_bits_with_no_cast_of_a_weights_gradient(transport):
    def step_of(model, raw, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(4, 24)).float().square().sum()
        with WideningCasts() as seen:
            loss.backward()
        assert ((24, 24) in seen.shapes) == (model is raw)

    def body(rank, world):
        raw = nn.Sequential(*(nn.Linear(24, 24) for _ in range(4)))
        twin, model = copy.deepcopy(raw), FlexDDP(raw, bucket_cap_mb=0.005)
        for step in range(5):
            raw.zero_grad()
            run_step(step_of, model, raw, rank, step)
            expected = mean_gradients(step_of, twin, range(world), step)
            for name, parameter in raw.named_parameters():
                assert torch.equal(parameter.grad, expected[name].float())

    run_ranks(body)


def test_a_cast_keeps_its_gradient_for_whoever_asks_for_it():
    def body(rank, world):
        subject = Subject(rank, world, Net)
        subject.check_steps(3)
        subject.raw.zero_grad()
        weight, casts = subject.raw.layers[0][0].weight, []

        def run(layer, x):
            casts.append(layer[0].weight.float())
            return nn.functional.linear(x.float(), casts[-1]).double()

        loss = mse(subject.model(batch(), run=run))
        (asked,) = torch.autograd.grad(loss, weight, retain_graph=True)
        loss.backward(inputs=[casts[0], subject.raw.layers[1][0].weight])
        assert weight.grad is None and torch.equal(casts[0].grad.double(), asked)

    run_ranks(body)


class Calls(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action(gradient)
        return gradient, None


class Wide(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(200, 200, bias=False) for _ in range(3))

    def forward(self, before_last_layer):
        return self[2](before_last_layer(self[1](self[0](torch.randn(2, 200))))).square().sum()


def test_a_large_gradient_on_a_cpu_is_packed_before_its_bucket_is_full(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")

    def step_of(model, raw, rank, step):
        def note_address(gradient):
            seen.append(raw[2].weight.grad.data_ptr())
            if step == 4:  # Nothing expects this part, which must be repaired.
                with torch.enable_grad():
                    raw[2](gradient).sum().backward()

        seen = []
        model(lambda x: Calls.apply(x, note_address)).backward()
        # After step 4 the Function is known to add to gradients, so they wait for it.
        assert step in (0, 5) or seen == [raw[2].weight.grad.data_ptr()]

    run_ranks(lambda *place: Subject(*place, Wide, bucket_cap_mb=25).check_steps(6, step_of))


def test_a_hook_may_edit_a_gradient_whose_bucket_is_not_full(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")

    def step_of(model, raw, rank, step):
        def edit(_):
            raw[2].weight.grad.data.add_(1)

        def with_hook(x):
            x.register_hook(edit)
            return x

        model(with_hook).backward()

    run_ranks(lambda *place: Subject(*place, Wide, bucket_cap_mb=25).check_steps(5, step_of))
