"""The user reads `.grad`'s memory through something else, which must go on showing the gradient."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    LAYERS,
    Stack,
    bare,
    batch,
    in_backward,
    inserted,
    no_sync,
    plain,
    require_exact,
    run_scenario,
    scenario,
    two_wrappers,
)
from flexreduce import PeerBackwardError, SyncError

SHUFFLED = (3, 5, 0, 4, 1, 2)  # It makes the wrapper regroup its buckets.


def shuffled(model, index):
    model(batch(index), SHUFFLED).square().sum().backward()


def with_late_gradient(model, index):
    def add_more(grad):
        with torch.enable_grad():
            bare(model).layers[5](grad).sum().backward()

    model(batch(index), inserted(in_backward(add_more), 1)).square().sum().backward()


def with_shared_checkpoint(model, index):
    def layer(x):
        return checkpoint(bare(model).layers[2], x, use_reentrant=True)

    model(batch(index), (0, layer, 1, layer, 3, 4, 5)).square().sum().backward()


def accumulating(model, index):
    with no_sync(model):
        shuffled(model, index + 10)
    shuffled(model, index)


def dropping_layers(model, index):
    model(batch(index), LAYERS[index::2]).square().sum().backward()


def place_in_flat_buffer(parameters, cut):
    flat = torch.zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = cut(part.view_as(parameter))
    return flat


def check_flat_buffer(rank, model, step, cut=lambda part: part):
    parameters = list(model.parameters())
    flat = place_in_flat_buffer(parameters, cut)
    for _ in range(5):
        flat.zero_()
        step(model, rank.index)
        require_exact(model, step, range(rank.world))
        assert torch.equal(flat, torch.cat([each.grad.flatten() for each in parameters]))


@pytest.mark.parametrize(
    "step", [shuffled, with_late_gradient, with_shared_checkpoint, accumulating, dropping_layers]
)
def test_a_flat_buffer_receives_the_mean(step, transport):
    run_scenario(lambda rank: check_flat_buffer(rank, rank.wrap(Stack()), step))


@pytest.mark.parametrize(
    "cut", [torch.Tensor.detach, lambda part: part.data], ids=["detach", "data"]
)
def test_its_parts_need_not_be_views(cut):
    run_scenario(lambda rank: check_flat_buffer(rank, rank.wrap(Stack()), shuffled, cut))


@scenario()
def test_two_wrappers_may_share_a_flat_buffer(rank):
    check_flat_buffer(rank, two_wrappers(rank), plain)


@scenario()
def test_a_flat_buffer_receives_a_comm_hooks_result(rank):
    model = rank.wrap(Stack())
    model.register_comm_hook(None, allreduce_hook)
    check_flat_buffer(rank, model, shuffled)


@pytest.mark.parametrize("failure", ["after the late gradient", "as it is added"])
def test_a_flat_buffer_outlasts_a_backward_that_fails_with_a_late_gradient(failure, transport):
    def body(rank):
        model = rank.wrap(Stack())
        parameters, layer = list(model.parameters()), bare(model).layers[5]
        flat = place_in_flat_buffer(parameters, lambda part: part)
        placed = [each.grad for each in parameters]

        def fail(_):
            if rank.index == 0:
                raise MemoryError

        def add_more_and_fail(grad):
            with torch.enable_grad():
                loss = layer(grad).sum()
                edge = torch.autograd.graph.get_gradient_edge(next(layer.parameters()))
            with ExitStack() as hooks:
                if failure == "as it is added":
                    hooks.enter_context(edge.node.register_prehook(fail))
                loss.backward()
            fail(grad)

        for _ in range(3):
            plain(model, rank.index)
        with pytest.raises(PeerBackwardError if rank.index else MemoryError):
            model(batch(rank.index), inserted(in_backward(add_more_and_fail), 1)).sum().backward()
        assert all(each.grad is grad for each, grad in zip(parameters, placed, strict=True))
        flat.zero_()
        plain(model, rank.index)
        require_exact(model, plain, range(rank.world))
        assert torch.equal(flat, torch.cat([each.grad.flatten() for each in parameters]))

    run_scenario(body)


ALIASES = {
    "itself": lambda grad: grad,
    "detach": torch.Tensor.detach,
    "data": lambda grad: grad.data,
    "view": lambda grad: grad.view(-1),
    "numpy": torch.Tensor.numpy,
}


@pytest.mark.parametrize("taken", ["before wrapping", "under no_sync", "after a round"])
def test_aliases_go_on_showing_the_gradient(taken, transport):
    def check(rank, alias_of):
        module = Stack()
        if taken == "before wrapping":
            plain(module, 0)
        model = rank.wrap(module)
        if taken == "under no_sync":
            with model.no_sync():
                plain(model, rank.index)
        elif taken == "after a round":
            plain(model, rank.index)
        aliases = [alias_of(parameter.grad) for parameter in module.parameters()]
        for step in [plain] * 2 + [shuffled] * 9 + [with_late_gradient, dropping_layers]:
            module.zero_grad(set_to_none=False)
            step(model, rank.index)
            require_exact(model, step, range(rank.world))
            for alias, parameter in zip(aliases, module.parameters(), strict=True):
                assert np.array_equal(alias.flatten().tolist(), parameter.grad.flatten().tolist())

    def body(rank):
        for alias_of in ALIASES.values():
            check(rank, alias_of)

    run_scenario(body)


@scenario()
def test_foreign_memory_and_other_strides_receive_the_mean(rank):
    model = rank.wrap(Stack())
    first, second = model.module.layers[0].weight, model.module.layers[1].weight
    array, transposed = np.zeros((8, 8)), torch.empty_strided((8, 8), (1, 8))
    first.grad, second.grad = torch.from_numpy(array), transposed
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        plain(model, rank.index)
        require_exact(model, plain, range(rank.world))
        assert array.tolist() == first.grad.tolist() and second.grad is transposed


class Summed(nn.Module):
    """On rank 0, autograd gives both tables views of one tensor as their gradients."""

    def __init__(self):
        super().__init__()
        self.one, self.other = (nn.Parameter(torch.ones(4, 2)) for _ in range(2))
        self.stack = Stack()

    def forward(self, index, is_late):
        def add_tables(_=None):
            with torch.enable_grad():
                other = self.other.view(-1) if index == 0 else 3 * self.other.view(-1)
                ((self.one.view(-1) + other) * torch.arange(8.0)).sum().backward()

        x = self.stack(batch(index), inserted(in_backward(add_tables), 1) if is_late else LAYERS)
        return x.sum() + self.one.sum() + 2 * self.other.sum()


@scenario()
def test_late_gradients_that_share_memory_get_their_own_means(rank):
    model = rank.wrap(Summed())
    for is_late in (False, False, False, True):

        def step(model, index, is_late=is_late):
            model(index, is_late).backward()

        model.zero_grad()
        step(model, rank.index)
        require_exact(model, step, range(rank.world))


@scenario()
def test_an_edit_in_transit_is_still_refused_for_an_aliased_gradient(rank):
    model = rank.wrap(Stack())
    for _ in range(3):
        plain(model, rank.index)
    last = model.module.layers[5].weight
    last.grad = torch.zeros_like(last)
    alias = last.grad.detach()
    path = inserted(in_backward(lambda grad: grad + 0 * alias.mul_(2).sum()), 1)
    with pytest.raises(SyncError, match=r"layers\.5\.weight.*after it had been sent"):
        model(batch(rank.index), path).sum().backward()
