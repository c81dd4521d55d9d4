"""Ranks that are all there, but differ in their models or in how their backwards went."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from flexreduce import FlexDDP, PeerBackwardError, RankLostError, SyncError
from support import cases
from support.cases import Net, batch, mse, reentrant
from support.faults import net_with_buffers, step_that_calls
from support.oracle import Subject, assert_gradients
from support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("transport")


def out_of_memory():
    raise torch.OutOfMemoryError("scripted")


def fails_inside_a_checkpoint(model, raw, rank, step):
    def layer_that_fails(layer, x):
        output = layer(x)
        if rank == 1 and layer is raw.layers[1] and output.requires_grad:
            output.register_hook(lambda _: out_of_memory())
        return output

    mse(model(batch(), run=lambda layer, x: reentrant(layer_that_fails, layer, x))).backward()


@pytest.mark.parametrize("build", [Net, net_with_buffers])
@pytest.mark.parametrize("failing", [step_that_calls(out_of_memory), fails_inside_a_checkpoint])
@pytest.mark.parametrize("steps_before", [0, 4])
def test_a_failed_backward_is_named_and_all_go_on(build, failing, steps_before):
    def body(rank, world):
        subject = Subject(rank, world, build)
        subject.check_steps(steps_before)
        own, theirs = (torch.OutOfMemoryError, "scripted"), (PeerBackwardError, "on rank 1")
        kind, text = own if rank == 1 else theirs
        for _ in range(3):
            with pytest.raises(kind, match=text):
                subject.run(failing)
            subject.check_steps(3, cases.layerdrop.step)

    run_ranks(body, world=3)


def test_a_failed_backward_does_not_wait_for_another_threads_backward():
    """Rank 1 holds up the wrapped backward until the unwrapped one's exception has been caught."""

    def body(rank, world):
        subject, spare = Subject(rank, world), dist.new_group()
        subject.check_steps()
        subject.raw.zero_grad()
        expected, is_running = subject.expected(), threading.Event()

        def start_training_then_fail(_):
            steps.append(pool.submit(subject.run, step_that_calls(is_running.set, on_rank=0)))
            assert is_running.wait(30)
            out_of_memory()

        with ThreadPoolExecutor(1) as pool:
            steps = []
            if rank == 0:
                loss = torch.ones((), requires_grad=True) * 2
                loss.register_hook(start_training_then_fail)
                with pytest.raises(torch.OutOfMemoryError):
                    loss.backward()
            dist.barrier(spare)
            steps[0].result() if steps else subject.run()
        assert_gradients(subject.raw, expected)

    run_ranks(body, timeout=1800, deadline=40)


def test_a_rank_whose_backward_fails_receives_nothing():
    """On a GPU, a caller in C++ does not wait for that, and may already be in zero_grad."""

    def body(rank, world):
        subject = Subject(rank, world, cases.ThreeHeads)
        subject.check_steps(3, cases.task_head_per_rank.step)
        subject.raw.zero_grad()
        loss = mse(subject.model(batch(), head=rank))
        if rank == 1:
            subject.raw.stem[0].bias.register_hook(lambda _: out_of_memory())
        with (
            ThreadPoolExecutor() as pool,
            pytest.raises((PeerBackwardError, torch.OutOfMemoryError)),
        ):
            pool.submit(loss.backward).result()
        return subject.raw.heads[0].weight.grad is None

    assert run_ranks(body) == [False, True]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda net: net.heads.append(nn.Linear(8, 8)), "heads.1.weight"),
        (lambda net: net.layers.pop(3), "layers.3.0.bias|heads.0.weight"),
        (lambda net: net.layers[2].__setitem__(0, nn.Linear(8, 9)), r"layers.2.0.weight.*9, 8"),
        (lambda net: net.layers[1].half(), "layers.1.0.weight.*float16"),
        (lambda net: net.stem.register_buffer("count", torch.ones(())), "stem.count"),
    ],
    ids=["more", "fewer", "shape", "dtype", "buffer"],
)
def test_models_that_differ_are_refused_on_every_rank(edit, message):
    def body(rank, world):
        net = Net()
        if rank == 1:
            edit(net)
        with pytest.raises(SyncError, match=message) as caught:
            FlexDDP(net)
        assert "rank 1" in str(caught.value)
        Subject(rank, world).check_steps(1)

    run_ranks(body, world=3)


def test_a_parameter_unfrozen_on_one_rank_gets_the_exact_mean():
    def frozen_stem():
        net = Net()
        net.stem.requires_grad_(False)
        return net

    def step_of(model, raw, rank, step):
        raw.stem.requires_grad_(rank == 1 and step >= 2)
        mse(model(batch())).backward()

    run_ranks(lambda *place: Subject(*place, frozen_stem).check_steps(6, step_of), world=3)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda net: net.stem.append(nn.Linear(8, 8)), "stem.2"),
        (lambda net: net.heads[0].float(), "heads.0"),
    ],
    ids=["added", "cast"],
)
def test_a_parameter_changed_on_one_rank_is_named_on_every_rank(edit, name):
    def body(rank, world):
        subject = Subject(rank, world)
        subject.raw.heads[0].register_forward_pre_hook(lambda m, x: x[0].to(m.weight.dtype))
        subject.check_steps()
        subject.raw.zero_grad()
        if rank == 1:
            edit(subject.raw)
        with pytest.raises(SyncError, match=name) as caught:
            subject.run()
        assert re.search(
            r"on rank \d.*Add, cast or move it on every rank|on rank 1 alone", str(caught.value)
        )

    run_ranks(body, world=3)


def test_a_parameter_cast_during_forward_is_named():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.raw.register_forward_hook(lambda net, *_: net.heads.float() and None)
        with pytest.raises(SyncError, match=r"'heads.0.\w+' was float64.*before the forward"):
            subject.run()

    run_ranks(body)


def test_a_second_backward_on_one_rank_raises_on_every_rank():
    def body(rank, world):
        subject = Subject(rank, world)
        loss = mse(subject.model(batch()))
        loss.backward(retain_graph=True)
        with pytest.raises(SyncError, match=r"rank 1 ran a second backward.*no_sync"):
            loss.backward() if rank == 1 else subject.run()
        subject.check_steps()

    run_ranks(body)


def test_a_rank_that_drops_its_wrapper_is_named():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        if rank == 0:
            with pytest.raises(RankLostError, match=r"rank 1 is gone.*join\(\)"):
                subject.run()

    run_ranks(body, timeout=1800, deadline=30)


def test_a_sent_gradient_that_is_edited_in_backward_is_named():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        subject.raw.zero_grad()
        with pytest.raises(SyncError, match=r"'heads.0.weight' on rank 1 was changed during"):
            subject.run(step_that_calls(lambda: subject.raw.heads[0].weight.grad.mul_(2)))
        subject.raw.zero_grad()
        subject.run()
        assert_gradients(subject.raw, subject.expected())

    run_ranks(body)
