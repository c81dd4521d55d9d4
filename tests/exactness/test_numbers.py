"""Overflow, NaN, the wire's type, and gradients that the user keeps."""

import pytest
import torch
from torch import nn

from flexreduce import FlexDDP
from support import cases, hard_cases
from support.oracle import TINY_BUCKETS, Subject, check_case
from support.ranks import run_ranks


class Given(nn.Module):
    """Its weight's gradient is its input. `late` is added once the first bucket has left."""

    def __init__(self, dtype, size=1000):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(size, dtype=dtype))
        self.weight = nn.Parameter(torch.zeros(size, dtype=dtype))

    def forward(self, gradient, late=None):
        hidden = self.first * 0
        if late is not None:
            hidden.register_hook(lambda _: self.weight.backward(late))
        return (hidden + self.weight * gradient).sum()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_late", [False, True])
def test_gradients_near_the_maximum_do_not_overflow(dtype, is_late, transport):
    def body(rank, world):
        model = FlexDDP(Given(dtype), **TINY_BUCKETS)
        large = torch.full((1000,), 0.9 * torch.finfo(dtype).max, dtype=dtype)
        for step in range(4):
            model.zero_grad()
            is_held_back = is_late and step == 3
            model(*((0 * large, large) if is_held_back else (large,))).backward()
            torch.testing.assert_close(model.module.weight.grad, large, rtol=0.01, atol=0)
        return model.stats().last.bytes_repaired > 0

    assert run_ranks(body, world=3) == [is_late] * 3


def test_shared_memory_sums_half_types_in_float32():
    def body(rank, world):
        model = FlexDDP(Given(torch.bfloat16))
        values = torch.randn(world, 1000).bfloat16()
        model(values[rank]).backward()
        assert torch.equal(model.module.weight.grad, values.double().mean(0).bfloat16())

    run_ranks(body, world=4)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_bad_number_reaches_every_rank_and_is_gone_in_the_next_step(
    poison, set_to_none, transport
):
    def poisoned(model, raw, rank, step):
        (model(cases.batch()).sum() * (poison if rank == 1 else 1)).backward()

    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        subject.run(poisoned)
        assert not any(p.grad.isfinite().any() for p in subject.raw.parameters())
        subject.raw.zero_grad(set_to_none)
        subject.run(cases.layerdrop.step)
        assert all(p.grad is None or p.grad.isfinite().all() for p in subject.raw.parameters())
        subject.check_steps(4, cases.layerdrop.step)

    run_ranks(body, world=3)


@pytest.mark.parametrize(
    "keep",
    [lambda g: g, lambda g: g.numpy(), lambda g: g.view(-1)[1:], lambda g: g.detach()],
    ids=["tensor", "numpy", "view", "detached"],
)
def test_a_kept_gradient_never_changes(keep, transport):
    def body(rank, world):
        subject, kept = Subject(rank, world), []
        for step in range(8):
            subject.check_steps(
                1 + step % 2, cases.layerdrop.step if step % 3 else cases.plain.step
            )
            if rank == 0:
                held = [keep(p.grad) for p in subject.raw.parameters() if p.grad is not None]
                kept += [(each, each.tolist()) for each in held]
        del subject
        assert all(each.tolist() == then for each, then in kept)

    run_ranks(body)


@pytest.mark.parametrize(
    "case", [cases.reentrant_layerdrop, hard_cases.hook_runs_a_backward_on_a_sent_layer]
)
def test_a_narrow_wire_sends_less(case, transport):
    narrow = check_case(case, reduce_dtype=torch.bfloat16, tolerance=0.02)[0][-1].total
    wide = check_case(case)[0][-1].total
    assert 4 * (narrow.bytes_sent + narrow.bytes_repaired) <= wide.bytes_sent + wide.bytes_repaired


@pytest.mark.parametrize(
    ("dtype", "wire"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_reduce_dtype_is_the_type_of_the_sum(dtype, wire, transport):
    def body(rank, world):
        model = FlexDDP(Given(dtype), reduce_dtype=wire)
        values = torch.randn(world, 1000).to(dtype)
        model(values[rank]).backward()
        expected = (values / world).to(wire).double().sum(0).to(wire).to(dtype)
        assert torch.equal(model.module.weight.grad, expected)

    run_ranks(body, world=2 if wire == torch.bfloat16 else 4)


def test_grad_dtype_is_followed(transport):
    def body(rank, world):
        raw = Given(torch.bfloat16)
        raw.weight.grad_dtype = torch.float32
        model = FlexDDP(raw)
        model(torch.full((1000,), 1 + rank * 2**-7, dtype=torch.bfloat16)).backward()
        assert torch.equal(raw.weight.grad, torch.full((1000,), 1 + 2**-8))

    run_ranks(body)
