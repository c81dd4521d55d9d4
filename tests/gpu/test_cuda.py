"""Needs a GPU. CUDA starts only inside ranks, because it does not survive a fork."""

import copy
from functools import partial

import pytest
import torch

from flexreduce import FlexDDP
from flexreduce._build import cuda, load
from support import cases, hard_cases
from support.cases import Net, batch, mse, random_layers, reentrant
from support.oracle import (
    TINY_BUCKETS,
    Subject,
    assert_gradients,
    cases_in,
    mean_gradients,
    run_step,
    train,
)
from support.packing import CASTS, check_random_pack
from support.ranks import run_ranks

CARDS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(CARDS == 0, reason="needs a CUDA device")
two_cards = pytest.mark.skipif(CARDS < 2, reason="needs two CUDA devices")
ONE_NCCL, TWO_GLOO = pytest.param("nccl", 1), pytest.param("gloo", 2)
TWO_NCCL = pytest.param("nccl", 2, marks=two_cards)
every_setup = pytest.mark.parametrize(("backend", "world"), [TWO_GLOO, ONE_NCCL, TWO_NCCL])
nccl_setups = pytest.mark.parametrize(("backend", "world"), [ONE_NCCL, TWO_NCCL])


def on_gpus(body, backend="gloo", world=1):
    """Gloo ranks share the first card. NCCL ranks have one each."""

    def on_card(rank, world):
        card = torch.device("cuda", rank if backend == "nccl" else 0)
        torch.cuda.set_device(card)
        with card:
            return body(rank, world)

    return run_ranks(on_card, world, backend=backend, deadline=240)


def test_the_kernels_give_atens_bits():
    def body(rank, world):
        with torch.device("cpu"):
            for seed, (source, target) in enumerate(CASTS * 4):
                check_random_pack(load()._kernels.pack, source, target, seed + seed // 16, "cuda")
        return load().pack_kernels(torch.device("cuda", 0))

    assert on_gpus(body) == ["cuda" if cuda.find_toolkit() else "aten"]


def test_a_span_of_more_than_2_to_the_31_elements():
    def body(rank, world):
        values = torch.ones(2**31 + 77, dtype=torch.float16)
        load()._kernels.pack([values[1:]], [values[1:]], 0.5)
        return values[0].item(), values[1:].amin().item(), values[1:].amax().item()

    assert on_gpus(body) == [(1, 0.5, 0.5)]


@every_setup
def test_every_scenario_is_exact(backend, world):
    def body(rank, world):
        torch.set_default_dtype(torch.float64)
        digests = {}
        for case in cases_in(cases) + cases_in(hard_cases):
            print(case.name, flush=True)
            digests[case.name] = train(case, rank, world, wrap=partial(FlexDDP, **TINY_BUCKETS))[0]
        return digests

    first, *others = on_gpus(body, backend, world)
    assert others == [first] * (world - 1)


class Dawdle(torch.autograd.Function):
    """Holds up its stream in backward, so that a missing wait reads a gradient too early."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(20_000_000)
        return gradient


@every_setup
def test_layers_on_side_streams(backend, world):
    def body(rank, world):
        streams = [torch.cuda.Stream() for _ in range(3)]

        def on_a_side_stream(layer, x):
            outer = torch.cuda.current_stream()
            streams.append(side := streams.pop(0))
            side.wait_stream(outer)
            x.record_stream(side)
            with torch.cuda.stream(side):
                output = Dawdle.apply(layer(x))
            outer.wait_stream(side)
            output.record_stream(outer)
            return output

        def step_of(model, raw, rank, step):
            mse(model(batch(), path=random_layers() * 2, run=on_a_side_stream)).backward()

        with torch.cuda.stream(constructors := torch.cuda.Stream()):
            subject = Subject(rank, world)
        torch.cuda.current_stream().wait_stream(constructors)
        subject.check_steps(8, step_of)

    on_gpus(body, backend, world)


@every_setup
def test_autocast_with_a_grad_scaler(backend, world):
    def body(rank, world):
        raw, scaler = Net(), torch.amp.GradScaler(init_scale=256)
        model, optimizer = FlexDDP(raw), torch.optim.SGD(raw.parameters(), lr=0.1)

        def step_of(model, raw, rank, step):
            with torch.autocast("cuda", torch.float16):
                loss = mse(model(batch(), path=random_layers(), run=reentrant).float())
            scaler.scale(loss * (1e9 if (rank, step) == (0, 2) else 1)).backward()

        for step in range(5):
            expected = mean_gradients(step_of, copy.deepcopy(raw), range(world), step)
            run_step(step_of, model, raw, rank, step)
            if step != 2:
                assert_gradients(raw, expected, tolerance=1e-3)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        model.check_replicas()
        return scaler.get_scale()

    assert on_gpus(body, backend, world) == [128] * world


@nccl_setups
def test_a_whole_step_is_captured_in_a_graph(backend, world, monkeypatch):
    def body(rank, world):
        torch.set_default_dtype(torch.float64)
        rows, side = batch(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            subject = Subject(rank, world)
            for _ in range(11):
                subject.raw.zero_grad()
                subject.model(rows).square().sum().backward()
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

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    on_gpus(body, backend, world)


@nccl_setups
def test_a_step_never_synchronises_the_device(backend, world):
    def body(rank, world):
        model = FlexDDP(Net(), **TINY_BUCKETS)
        for step in range(12):
            torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")
            model.zero_grad()
            mse(model(batch(), path=[(step + rank) % 4, 0], run=reentrant)).backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            batch().sum().item()

    on_gpus(body, backend, world)


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_cards)])
def test_a_module_spread_over_devices(other):
    def spread():
        net = Net()
        net.layers[2:].to(other)
        return net

    def where_it_lives(layer, x):
        return layer(x.to(layer[0].weight.device)).to(x.device)

    def step_of(model, raw, rank, step):
        mse(model(batch(), path=random_layers(), run=where_it_lives)).backward()

    def body(rank, world):
        Subject(rank, world, spread).check_steps(8, step_of)

    on_gpus(body, "gloo", 2)
