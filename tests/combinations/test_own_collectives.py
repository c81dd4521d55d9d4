"""The model's own communication in backward."""

import copy
import os
import time
from datetime import timedelta
from functools import partial
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    LAYERS,
    OUT_OF_MEMORY,
    Rank,
    Stack,
    Stage,
    batch,
    in_backward,
    inserted,
    is_wrapper,
    plain,
    require_exact,
    run_scenario,
    scenario,
    train,
    two_wrappers,
)
from flexreduce import RankLostError


def scaled_by_all(model: Any, index: int, grad: Tensor) -> Tensor:
    """Scales by a sum over ranks. A bare copy knows the answer, and does not communicate."""
    if not is_wrapper(model):
        return grad * sum(range(1, dist.get_world_size() + 1))
    total = torch.tensor(index + 1.0)
    dist.all_reduce(total)
    return grad * total


class EditGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edit: Stage) -> Tensor:
        ctx.edit = edit
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.edit(grad), None


@scenario()
def test_late_collective_inside_a_checkpoint(rank: Rank) -> None:
    """A checkpoint gains a Function with a collective, at a different depth on each rank: exact."""

    def step(model: Any, index: int, is_late: bool) -> None:
        def inner(x: Tensor) -> Tensor:
            edit = partial(scaled_by_all, model, index)
            return EditGradient.apply(x, edit) if is_late else x.sin()

        stage = partial(checkpoint, inner, use_reentrant=True)
        model(batch(index), inserted(stage, (1, 5)[index])).square().sum().backward()

    model = rank.wrap(Stack())
    for number in range(10):
        train(rank, model, partial(step, is_late=number >= 8))


@scenario()
def test_late_collective_in_a_tensor_hook(rank: Rank) -> None:
    """A hook issues its first collective in step 9, at a different depth on each rank: exact."""

    def step(model: Any, index: int) -> None:
        stage = in_backward(partial(scaled_by_all, model, index))
        model(batch(index), inserted(stage, (1, 5)[index])).square().sum().backward()

    model = rank.wrap(Stack())
    for number in range(10):
        train(rank, model, step if number >= 8 else plain)


def send_scale(model: Any, peer: int, grad: Tensor) -> None:
    if is_wrapper(model):
        dist.send(torch.tensor(3.0), peer)


def receive_scale(model: Any, peer: int, grad: Tensor) -> Tensor:
    scale = torch.tensor(3.0)
    if is_wrapper(model):
        dist.recv(scale.zero_(), peer)
    return grad * scale


@scenario()
def test_send_and_recv_in_backward(rank: Rank) -> None:
    """From step 6, one backward waits for a send from the other's: exact."""

    def step(model: Any, index: int, is_late: bool) -> None:
        send, receive = torch.clone, torch.clone
        if is_late:
            send = in_backward(partial(send_scale, model, 1))
            receive = in_backward(partial(receive_scale, model, 0))
        output = model(batch(0), inserted(send, 1)) if index == 0 else model(batch(1), (0, 2, 4))
        (output if index == 0 else receive(output)).square().sum().backward()

    model = rank.wrap(Stack())
    for number in range(8):
        train(rank, model, partial(step, is_late=number >= 5))


def with_collective(model, index, position=3, failure_at=None):
    path = list(inserted(in_backward(partial(scaled_by_all, model, index)), position))
    if failure_at is not None:
        path.insert(failure_at, OUT_OF_MEMORY)
    model(batch(index), path).square().sum().backward()


@scenario(world=3)
def test_a_collective_in_the_loss_opens_the_round(rank: Rank) -> None:
    """It comes before the wrapper's output on one rank, and inside the wrapper on the others."""

    def step(model, index):
        if index > 0:
            return with_collective(model, index, position=len(LAYERS))
        scale = in_backward(partial(scaled_by_all, model, index))
        scale(model(batch(index)).square().sum()).backward()

    model = rank.wrap(Stack())
    for number in range(8):
        train(rank, model, step if number >= 4 else plain)
    assert model.stats().last.buckets_launched_early > 0 == model.stats().last.bytes_repaired


@scenario()
def test_a_collective_may_edit_a_gradient_in_its_own_hook(rank: Rank) -> None:
    def step(model, index):
        def scale(parameter):
            parameter.grad.copy_(scaled_by_all(model, index, parameter.grad))

        layer = (model.module if is_wrapper(model) else model).layers[2 + 2 * index]
        with layer.weight.register_post_accumulate_grad_hook(scale):
            plain(model, index)

    model = rank.wrap(Stack())
    for number in range(8):
        train(rank, model, step if number >= 4 else plain)


@scenario()
def test_a_comm_hook_meets_a_late_collective_before_any_bucket_has_left(rank: Rank) -> None:
    model = rank.wrap(Stack())
    model.register_comm_hook(None, allreduce_hook)
    for number in range(8):
        train(rank, model, partial(with_collective, position=6) if number >= 4 else plain)
    assert "comm hook" in model.stats().overlap_off


def collective_before_one_ranks_checkpoint(model, index):
    x = batch(index).requires_grad_()
    output = checkpoint(model, x, use_reentrant=True) if index else model(x)
    in_backward(partial(scaled_by_all, model, index))(output).square().sum().backward()


@scenario()
def test_a_collective_in_a_checkpoint_around_the_wrapper_on_one_rank(rank: Rank) -> None:
    """That rank meets the collective before it can know of its round, so all hold their buckets."""
    for model in two_wrappers(rank):
        for _ in range(4):
            train(rank, model, collective_before_one_ranks_checkpoint)


def test_a_send_that_is_received_outside_backward_holds_buckets_for_a_while(monkeypatch):
    def body(rank: Rank) -> list[bool]:
        model, held = rank.wrap(Stack()), []
        for number in range(80):
            sends = number == 5 and rank.index == 0
            output = model(
                batch(0),
                inserted(in_backward(partial(send_scale, model, 1)), 3) if sends else LAYERS,
            )
            if number == 5 and rank.index == 1:
                receive_scale(model, 0, output)
            output.sum().backward()
            held.append(model.stats().last.buckets_launched_early == 0)
        train(rank, model)
        return held

    monkeypatch.setenv("FLEXREDUCE_SHM", "0")
    for held in run_scenario(body, world=3):
        assert held[6:] == [True] * 63 + [False] * 11 and not any(held[1:5])


@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_failure_before_a_collective_ends_the_job_promptly(steps_before, has_hook, transport):
    def body(rank: Rank) -> None:
        model = rank.wrap(Stack())
        if has_hook:
            model.register_comm_hook(None, allreduce_hook)
        for _ in range(steps_before):
            train(rank, model, with_collective)
        if rank.index == 1:
            with pytest.raises(torch.OutOfMemoryError):
                with_collective(model, 1, failure_at=5)
        with pytest.raises(RankLostError, match="raised on rank 1 before one of the model's own"):
            with_collective(model, rank.index)

    run_scenario(body, world=3, timeout=1800, deadline=30)


def test_a_failure_is_not_hidden_by_a_peer_that_cannot_answer():
    def body(rank: Rank) -> None:
        def wait_unseen(_):
            dist.all_reduce(torch.ones(1), async_op=True).wait()

        model, path = rank.wrap(Stack()), inserted(in_backward(wait_unseen), 3)
        model(batch(0), path).sum().backward()
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(0), (*path, OUT_OF_MEMORY, 0) if rank.index else path).sum().backward()

    run_scenario(body, timeout=1800, deadline=30, never_return=[0])


@scenario()
def test_ranks_that_all_fail_before_a_collective_can_confer_and_retry(rank: Rank) -> None:
    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, with_collective)
        with pytest.raises(torch.OutOfMemoryError):
            with_collective(model, rank.index, failure_at=5)
        dist.barrier()


@pytest.mark.parametrize("has_collective", [False, True])
def test_a_turn_is_put_off_while_a_peer_waits_for_a_send(has_collective, monkeypatch):
    """Rank 1 receives between its forward and its backward, so it cannot answer rank 0's turn."""

    def step(model, index):
        path = inserted(in_backward(partial(send_scale, model, 1)), 4) if index == 0 else LAYERS
        if has_collective:
            path = (in_backward(partial(scaled_by_all, model, index)), *path)
        output = model(batch(index).requires_grad_(), path)
        if index == 1:
            receive_scale(model, 0, output)
        output.square().sum().backward()

    def body(rank: Rank) -> None:
        model, _idle = two_wrappers(rank)
        for number in range(7):
            train(rank, model, step if number >= 5 else plain)

    monkeypatch.setenv("FLEXREDUCE_SHM", "0")
    run_scenario(body)


@scenario(timeout=2)
def test_the_models_collective_has_its_own_groups_timeout(rank: Rank) -> None:
    def after_a_pause(_):
        time.sleep(3 * rank.index)
        dist.all_reduce(torch.ones(1), group=patient)

    model, patient = rank.wrap(Stack()), dist.new_group(timeout=timedelta(seconds=30))
    model(batch(0), inserted(in_backward(after_a_pause), 3)).sum().backward()
    train(rank, model)


@scenario()
def test_a_rank_that_skips_the_first_backward_may_issue_its_collective_by_hand(rank: Rank) -> None:
    model = rank.wrap(Stack())
    for _ in range(4):
        model.zero_grad()
        if rank.index == 0:
            with_collective(model, 0)
        else:
            scaled_by_all(model, 1, torch.ones(()))
            model.sync_gradients()
        require_exact(model, with_collective, [0], rank.world)


@scenario()
def test_a_comm_hook_meets_a_late_collective_without_the_host_channel(rank: Rank) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"  # The group itself is connected by now.
    model = rank.wrap(Stack())
    model.register_comm_hook(None, allreduce_hook)
    for _ in range(4):
        train(rank, model)
    train(rank, model, lambda model, index: with_collective(model, index, (1, 5)[index]))


@scenario()
def test_send_to_a_rank_whose_backward_has_not_begun(rank: Rank) -> None:
    """The layers change, so the sender's backward is also waiting for that rank's plan."""

    def send(grad: Tensor) -> None:
        dist.send(grad, 1)

    def step(model: Any, index: int, number: int) -> None:
        hands_over = is_wrapper(model) and number == 4
        path = [0, *([in_backward(send)] if hands_over and index == 0 else []), 1 + number % 2, 3]
        output = model(batch(index), path)
        if hands_over and index == 1:
            dist.recv(torch.empty_like(output), 0)
        output.square().sum().backward()

    model = rank.wrap(Stack())
    for number in range(6):
        train(rank, model, partial(step, number=number))


@pytest.mark.parametrize("has_buffers", [False, True])
def test_one_rank_checkpoints_a_wrapper_that_communicates(has_buffers, transport) -> None:
    def step(model: Any, index: int, number: int) -> None:
        path = inserted(lambda x: EditGradient.apply(x, partial(scaled_by_all, model, index)), 1)
        x = batch(index).requires_grad_()
        is_checkpointed = index == 0 and number == 4
        output = (
            checkpoint(model, x, path, use_reentrant=True) if is_checkpointed else model(x, path)
        )
        output.square().sum().backward()

    def body(rank: Rank) -> None:
        model = rank.wrap(Stack(buffers=has_buffers))
        for number in range(6):
            train(rank, model, partial(step, number=number))

    run_scenario(body)


@pytest.mark.parametrize("difference", ["comm hook", "new copy"])
def test_a_collective_finds_the_ranks_in_different_wrappers(difference, transport) -> None:
    """Inner backwards have reached one wrapper on each rank, and only one could overlap."""

    def step(model, index, is_reentrant):
        run = partial(checkpoint, use_reentrant=is_reentrant)
        first, second = model if index else model[::-1]
        edit = partial(scaled_by_all, second, index)
        path = inserted(lambda x: EditGradient.apply(x, edit), 3)
        run(second, run(first, batch(index).requires_grad_()), path).square().sum().backward()

    def body(rank: Rank) -> None:
        model = two_wrappers(rank)
        if difference == "comm hook":
            model[0].register_comm_hook(None, allreduce_hook)
        for number in range(6):
            if difference == "new copy" and number == 4:
                model[0] = copy.deepcopy(model[0])
            train(rank, model, partial(step, is_reentrant=number >= 4))

    run_scenario(body)


@scenario()
def test_another_wrappers_round_does_not_end_a_hold(rank: Rank) -> None:
    """One rank meets the collective before it knows of its round, and could not answer a turn."""
    generator, discriminator = two_wrappers(rank)
    for _ in range(4):
        train(rank, generator, collective_before_one_ranks_checkpoint)
        train(rank, discriminator)
