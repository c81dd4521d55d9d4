"""The model's own communication in backward."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    Rank,
    Stack,
    Stage,
    batch,
    in_backward,
    inserted,
    is_wrapper,
    plain,
    scenario,
    train,
    unless_all_raise,
)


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
    """From step 6, one backward waits for a send from the other's: exact, or SyncError on all."""

    def step(model: Any, index: int, is_late: bool) -> None:
        send, receive = torch.clone, torch.clone
        if is_late:
            send = in_backward(partial(send_scale, model, 1))
            receive = in_backward(partial(receive_scale, model, 0))
        output = model(batch(0), inserted(send, 1)) if index == 0 else model(batch(1), (0, 2, 4))
        (output if index == 0 else receive(output)).square().sum().backward()

    model = rank.wrap(Stack())
    with unless_all_raise(dist.new_group()):
        for number in range(8):
            train(rank, model, partial(step, is_late=number >= 5))
