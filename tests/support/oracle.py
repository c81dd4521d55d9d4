"""The expected gradients: every rank's step, replayed on copies that never see a wrapper."""

import copy
import hashlib
import inspect
from types import SimpleNamespace

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from flexreduce import FlexDDP
from support.cases import Case, Net, batch, mse
from support.ranks import run_ranks

TINY_BUCKETS = {"bucket_cap_mb": 0.001}  # About two toy layers, so a model spans several buckets.
# All that double precision leaves of a gradient that is zero in theory, as a bias before a norm.
ROUNDING_NOISE = 1e-13


def with_lazy_buckets(module, **options):
    """Before torch 2.16 there is no such argument, and only a pickle can bring the option."""
    if "lazy_bucket_allocation" in inspect.signature(FlexDDP).parameters:
        return FlexDDP(module, lazy_bucket_allocation=True, **options)
    model = FlexDDP(module, **options)
    model._flex_options["lazy_bucket_allocation"] = True
    return copy.copy(model)


def cases_in(module):
    return [value for value in vars(module).values() if isinstance(value, Case)]


def run_step(step_of, model, raw, rank, step):
    torch.manual_seed(1000 * (step + 1) + rank)
    step_of(model, raw, rank, step)


def gradients_of(module):
    """By name. A gradient that is None is absent."""
    return {name: p.grad.detach() for name, p in module.named_parameters() if p.grad is not None}


def mean_of(everyones, divisor=None):
    """The mean of the ranks' `gradients_of`, in double precision. An absent one counts as zero."""
    total = {}
    for gradients in everyones:
        for name, grad in gradients.items():
            grad = grad.to(torch.promote_types(grad.dtype, torch.float64))
            if name in total and total[name].is_sparse:
                grad, total[name] = total[name], grad  # Only dense + sparse is defined.
            total[name] = total[name] + grad if name in total else grad
    return {name: grad / (divisor or len(everyones)) for name, grad in total.items()}


def mean_gradients(step_of, twin, ranks, step, divisor=None):
    """Replays the step of each of these ranks on a copy of `twin`."""
    replicas = {rank: copy.deepcopy(twin) for rank in ranks}
    for rank, replica in replicas.items():
        run_step(step_of, replica, replica, rank, step)
    return mean_of([gradients_of(each) for each in replicas.values()], divisor)


def set_gradients(module, gradients):
    for name, parameter in module.named_parameters():
        parameter.grad = gradients[name].to(parameter, copy=True) if name in gradients else None


def _own_part(whole, like):
    """Each rank checks its own shard, which is much quicker than gathering them."""
    return distribute_tensor(
        whole, like.device_mesh, like.placements, src_data_rank=None
    ).to_local()


def assert_gradients(raw, expected, tolerance=None):
    """`raw` is a module, or its parameters by name.

    The tolerance is a share of each gradient's own largest element.
    """
    for name, parameter in raw.items() if isinstance(raw, dict) else raw.named_parameters():
        got, want = parameter.grad, expected.get(name)
        assert (got is None) == (want is None), f"{name}: got {got}, expected {want}"
        if got is None:
            continue
        assert got.layout == want.layout, name
        error = tolerance or max(1e-9, 8 * torch.finfo(got.dtype).eps)
        got, want = got.detach(), want.to_dense().to(got.device)
        allowed = max(error * want.abs().max().item(), ROUNDING_NOISE) if want.numel() else 0
        if isinstance(got, DTensor):
            assert got.placements == parameter.placements, name
            got, want = got.to_local(), _own_part(want, got)
        got = got.to_dense().to(want.dtype)
        assert got.shape == want.shape, name
        assert torch.allclose(got, want, rtol=0, atol=allowed), (
            f"{name} is not the mean: off by {(got - want).abs().max():.1e}, not {allowed:.1e}"
        )


def digest(tensors):
    values = [None if each is None else each.detach().to_dense().tolist() for each in tensors]
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _descend(raw, set_to_none):
    with torch.no_grad():
        for parameter in raw.parameters():
            if parameter.grad is not None:
                parameter.sub_(0.01 * parameter.grad.to_dense().sgn())
    raw.zero_grad(set_to_none=set_to_none)


def train(case, rank, world, steps=6, wrap=FlexDDP, tolerance=None):
    """Checks every step. Returns a digest of all gradients, and each step's statistics."""
    torch.manual_seed(rank if case.seed_per_rank else 0)
    raw = case.build().train()
    twin = copy.deepcopy(raw)
    parts = {name: wrap(getattr(raw, name)) for name in case.wrap_separately}
    first = next(iter(parts.values())) if parts else wrap(raw)
    model = SimpleNamespace(**parts) if parts else first
    zeros, digests, history = {}, [], []
    for step in range(steps):
        if case.before_step:
            for module in (raw, twin):
                torch.manual_seed(step)
                case.before_step(module, step)
        twin.load_state_dict(raw.state_dict())
        expected = zeros | mean_gradients(case.step, twin, range(world), step)
        run_step(case.step, model, raw, rank, step)
        try:
            assert_gradients(raw, expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"step {step}: {error}") from None
        digests.append(digest(parameter.grad for parameter in raw.parameters()))
        history.append(first.stats())
        _descend(raw, case.set_to_none)
        if not case.set_to_none:
            zeros = {name: torch.zeros_like(grad) for name, grad in expected.items()}
    return digests, history


def check_case(case, world=2, steps=6, prepare=None, tolerance=None, wrapper=FlexDDP, **options):
    """Trains in real ranks. Returns each rank's `Stats` after each step."""

    def wrap(module):
        model = wrapper(module, **{**TINY_BUCKETS, **options})
        if prepare:
            prepare(model)
        return model

    def body(rank, world):
        torch.set_default_dtype(torch.float64)
        return train(case, rank, world, steps, wrap, tolerance)

    digests, histories = zip(*run_ranks(body, world), strict=True)
    assert all(each == digests[0] for each in digests), "the ranks' gradients differ in their bits"
    return histories


def plain_step(model, raw, rank, step):
    mse(model(batch())).backward()


class Subject:
    """A wrapped model and its unwrapped twin, for a test that drives the steps itself."""

    def __init__(self, rank, world, build=Net, wrapper=FlexDDP, **options):
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        self.rank, self.ranks = rank, range(world)
        self.raw = build()
        self.twin = copy.deepcopy(self.raw)
        self.model = wrapper(self.raw, **{**TINY_BUCKETS, **options})

    def run(self, step_of=plain_step, step=0):
        run_step(step_of, self.model, self.raw, self.rank, step)

    def expected(self, step_of=plain_step, step=0, **how):
        return mean_gradients(step_of, self.twin, how.pop("ranks", self.ranks), step, **how)

    def check_steps(self, count=3, step_of=plain_step):
        for step in range(count):
            self.raw.zero_grad()
            expected = self.expected(step_of, step)
            self.run(step_of, step)
            assert_gradients(self.raw, expected)
