"""Backwards that start in unusual places."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    LAYERS,
    OUT_OF_MEMORY,
    Rank,
    Stack,
    batch,
    in_backward,
    inserted,
    scenario,
    train,
    two_wrappers,
)


@scenario()
def test_backward_from_a_node_hook(rank: Rank) -> None:
    """The model's backward is started by a post-hook on a node of another graph: exact."""

    def step(model: Any, index: int) -> None:
        output = model(batch(index))
        loss = output.detach().requires_grad_().norm()
        loss.grad_fn.register_hook(lambda grads, _: output.backward(grads[0]))
        loss.backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


@scenario()
def test_backward_from_a_checkpoint_node_hook(rank: Rank) -> None:
    """The same from the node of a checkpoint around a second wrapper: exact, and no crash."""

    def step(model: Any, index: int) -> None:
        hidden = model[0](batch(index))
        output = checkpoint(model[1], hidden.detach().requires_grad_(), use_reentrant=True)
        output.grad_fn.register_hook(lambda grads, _: hidden.backward(grads[0]))
        output.square().sum().backward()

    model = two_wrappers(rank)
    for _ in range(3):
        train(rank, model, step)


def hidden_loss(model: Any, index: int, number: int) -> Tensor:
    """A loss on a hidden state. The forward's output is dropped."""
    kept: list[Tensor] = []
    model(batch(index, number), inserted(lambda x: kept.append(x) or x, 3))
    return kept[0].square().sum()


@scenario()
def test_many_pending_losses_on_hidden_states(rank: Rank) -> None:
    """120 forwards, then a backward for each, newest first, from a hidden state: exact."""

    def step(model: Any, index: int) -> None:
        for loss in reversed([hidden_loss(model, index, number) for number in range(120)]):
            loss.backward()

    train(rank, rank.wrap(Stack()), step)


@scenario()
def test_backward_from_a_final_callback(rank: Rank) -> None:
    def step(model, index):
        queue = torch.autograd.Variable._execution_engine.queue_callback
        later = model(batch(index, 1)).square().sum()
        model(
            batch(index), inserted(in_backward(lambda _: queue(later.backward)), 3)
        ).sum().backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


@scenario()
def test_a_node_hook_opens_a_round_whose_graph_holds_that_node(rank: Rank) -> None:
    """The engine is looping over the checkpoint's post hooks, so none may be added to them."""

    def step(model, index):
        kept = []

        def keep_checkpoint(x):
            kept.append(checkpoint(torch.sin, x, use_reentrant=True))
            return kept[0]

        model(batch(index), inserted(keep_checkpoint, 3))
        kept[0].grad_fn.register_hook(lambda *_: torch.ones((), requires_grad=True).backward())
        kept[0].square().sum().backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


def past_python(loss):
    """As a caller in C++ does, this goes straight to the engine."""
    arguments = (loss,), (torch.ones_like(loss),), False, False, ()
    torch._C._ImperativeEngine().run_backward(*arguments, True, True)


@scenario()
def test_a_backward_that_python_did_not_start(rank: Rank) -> None:
    def step(model, index):
        hidden = model[0](batch(index))
        past_python(checkpoint(model[1], hidden, use_reentrant=True).square().sum())

    model = two_wrappers(rank)
    for _ in range(3):
        train(rank, model, step)
        path = inserted(OUT_OF_MEMORY, 3) if rank.index else LAYERS
        with pytest.raises(RuntimeError, match="memory ran out" if rank.index else "on rank 1"):
            past_python(model[1](model[0](batch(0), path)).sum())


@scenario()
def test_a_repeat_from_a_hidden_state_after_many_other_forwards(rank: Rank) -> None:
    def step(model, index):
        loss = hidden_loss(model, index, 0)
        loss.backward(retain_graph=True)
        for _ in range(300):
            model(batch(index), [0])
        with torch.no_grad():
            model(batch(index))
        loss.backward()

    train(rank, rank.wrap(Stack()), step)


@scenario()
def test_a_final_callback_that_precedes_ours_may_train_another_wrapper(rank: Rank) -> None:
    main, side = two_wrappers(rank)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    train_side = torch.enable_grad()(lambda: train(rank, side))

    def step(model, index):
        loss = model(batch(index)).square().sum()
        if model is main:
            loss.register_hook(lambda _: queue(train_side))
        loss.backward()

    for _ in range(3):
        train(rank, main, step)
    assert side.stats().rounds == 3
