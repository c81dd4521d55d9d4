"""Optimizers, clipping, mixed precision and torch.compile, on changing graphs."""

import copy
import time

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP, accumulate
from support import cases
from support.cases import Net, batch, mse, random_layers, reentrant
from support.marks import slow
from support.oracle import Subject, assert_gradients, mean_gradients, run_step
from support.ranks import run_ranks


def give_gradients(module, gradients):
    for name, parameter in module.named_parameters():
        parameter.grad = gradients[name].to(parameter.dtype) if name in gradients else None


@pytest.mark.parametrize("as_views", [False, True])
def test_zero_and_clipping_follow_a_single_process(as_views, transport):
    def body(rank, world):
        step_of, subject = cases.reentrant_layerdrop.step, Subject(rank, world)
        sharded = ZeroRedundancyOptimizer(
            subject.model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=as_views
        )
        single = torch.optim.AdamW(subject.twin.parameters())
        for step in range(8):
            give_gradients(subject.twin, subject.expected(step_of, step))
            subject.run(step_of, step)
            for module, optimizer in ((subject.model, sharded), (subject.twin, single)):
                assert nn.utils.clip_grad_norm_(module.parameters(), 0.1) > 0.1
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(subject.raw.state_dict(), subject.twin.state_dict())

    run_ranks(body)


def test_an_overflow_on_one_rank_makes_every_scaler_skip(transport):
    def body(rank, world):
        raw, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=256)
        model, optimizer = FlexDDP(raw), torch.optim.SGD(raw.parameters(), lr=0.1)

        def step_of(model, raw, rank, step):
            with torch.autocast("cpu", torch.float16):
                loss = mse(model(batch(), path=random_layers(), run=reentrant).float())
            scaler.scale(loss * (1e9 if (rank, step) == (1, 2) else 1)).backward()

        moved = []
        for step in range(5):
            before = copy.deepcopy(raw)
            run_step(step_of, model, raw, rank, step)
            if step != 2:
                assert_gradients(raw, mean_gradients(step_of, before, range(world), step))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            moved.append(not torch.equal(before.stem[0].weight, raw.stem[0].weight))
        return moved, scaler.get_scale()

    assert run_ranks(body) == [([True, True, False, True, True], 128)] * 2


def one_layer_each(model, raw, rank, step):
    mse(model(batch(), path=[(rank + step) % 2])).backward()


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_compile_is_exact_on_a_changing_graph(is_outside, backend, monkeypatch):
    def body(rank, world):
        torch._inductor.config.compile_threads = 1
        subject = Subject(rank, world, bucket_cap_mb=None)
        if is_outside:
            subject.model = torch.compile(subject.model, backend=backend)
        else:
            subject.model._remove_autograd_hooks()
            subject.model = FlexDDP(torch.compile(subject.raw, backend=backend))
        subject.check_steps(4, one_layer_each)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2

    run_ranks(body, timeout=400, deadline=400)


def test_a_whole_step_may_be_compiled_while_a_rank_is_late(transport):
    def body(rank, world):
        model = FlexDDP(raw := nn.Linear(2, 1))

        @torch.compile(backend="eager")
        def step(x):
            model(x).sum().backward()
            for each in accumulate(model, [x, x]):
                model(each).sum().backward()
            model.sync_gradients()
            return model.clip_grad_norm_(100)

        for _ in range(3):
            raw.zero_grad()
            time.sleep(0.3 * rank)  # A long wait calls Python, which Dynamo must not compile.
            assert step(torch.full((1, 2), 1.0 + rank)) == pytest.approx(22**0.5)
            assert raw.weight.grad.tolist() == [[3, 3]]

    run_ranks(body)


class Wide(nn.Sequential):
    def forward(self, x):  # Dynamo skips a model whose code is all torch's.
        return super().forward(x).tanh()


@pytest.mark.parametrize("is_outside", [True, False])
def test_dynamo_splits_at_buckets_as_under_ddp(is_outside):
    def graphs(wrapper):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        raw = Wide(*(nn.Linear(512, 512) for _ in range(4)))
        if is_outside:
            model = torch.compile(wrapper(raw, bucket_cap_mb=1), backend=counter)
        else:
            model = wrapper(torch.compile(raw, backend=counter), bucket_cap_mb=1)
        model(torch.randn(2, 512)).sum().backward()
        return counter.frame_count

    def body(rank, world):
        assert graphs(FlexDDP) == graphs(DistributedDataParallel) > 1

    run_ranks(body)


def test_the_python_reducer_is_refused():
    def body(rank, world):
        torch._dynamo.config.optimize_ddp = "python_reducer"
        with pytest.raises(ValueError, match="python_reducer"):
            FlexDDP(Net())

    run_ranks(body, world=1)


def test_compiled_autograd_is_refused():
    def body(rank, world):
        loss = mse(FlexDDP(Net())(batch()))
        with (
            pytest.raises(RuntimeError, match=r"FlexDDP.*compiled autograd"),
            torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
        ):
            loss.backward()

    run_ranks(body)
