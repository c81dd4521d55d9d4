"""Backwards that start in unusual places."""

from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from combinations.steps import Rank, Stack, batch, inserted, scenario, train, two_wrappers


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
