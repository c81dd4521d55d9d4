"""Parameters that are swapped for one call, change their shape, or are tensor subclasses."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    WIDTH,
    Stack,
    bare,
    batch,
    no_sync,
    plain,
    require_mean,
    run_scenario,
    scenario,
    train,
)
from flexreduce import SyncError
from support.faults import our_warnings

SWAPS = {
    "frozen parameters": lambda p: nn.Parameter(p.detach() / 2, requires_grad=False),
    "trainable parameters": lambda p: nn.Parameter(p.detach() / 2),
    "plain tensors": lambda p: p.detach() / 2,
    "functions of the real ones": lambda p: p / 2,
}


def swapped_call(model, swap, inputs, every=1):
    named = list(model.named_parameters())[::every]
    return functional_call(model, {name: swap(parameter) for name, parameter in named}, inputs)


def swap_last(model, swap, index):
    return model(batch(index)) - swapped_call(model, swap, batch(index, 1))


def swap_first(model, swap, index):
    return swapped_call(model, swap, batch(index, 1)) - model(batch(index))


def swap_half(model, swap, index):
    return swapped_call(model, swap, batch(index), every=2)


def swap_on_one_rank(model, swap, index):
    return swap_last(model, swap, index) if index else model(batch(index))


def swap_in_checkpoint(model, swap, index, reentrant=False):
    output = model(batch(index))
    return output - checkpoint(swapped_call, model, swap, output, use_reentrant=reentrant)


def swap_in_reentrant_checkpoint(model, swap, index):
    return swap_in_checkpoint(model, swap, index, reentrant=True)


@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
def test_the_real_parameters_are_averaged(swap, transport):
    def body(rank):
        for forward in (
            *(swap_last, swap_first, swap_half, swap_on_one_rank),
            *(swap_in_checkpoint, swap_in_reentrant_checkpoint),
        ):

            def step(model, index, forward=forward):
                forward(model, swap, index).square().sum().backward()

            model = rank.wrap(Stack())
            for each in (step, step, step, plain, step):
                train(rank, model, each)
            del model

    with our_warnings() as texts:
        run_scenario(body)
    assert not texts


@scenario()
def test_a_backward_through_frozen_substitutes_is_local(rank):
    model = rank.wrap(Stack())
    for _ in range(rank.index * 2):
        inputs = batch(0).requires_grad_()
        swapped_call(model, SWAPS["frozen parameters"], inputs).sum().backward()
    train(rank, model)
    assert model.stats().rounds == 1


@scenario()
def test_a_swapped_forward_may_call_autograd_grad(rank):
    def slope(x):
        return torch.autograd.grad(x.sum(), x)[0] * x

    def step(model, index):
        loss = model(batch(index)).square().sum()
        average = {name: SWAPS["frozen parameters"](p) for name, p in model.named_parameters()}
        for _ in range(2):
            functional_call(model, average, (batch(0).requires_grad_(), (0, slope)))
        loss.backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.stack = nn.Embedding(6, WIDTH), Stack()

    def forward(self, index):
        hidden = self.stack(self.table(torch.tensor([index, len(self.table.weight) - 1])))
        return hidden @ self.table.weight.T


def tied(model, index):
    model(index).square().sum().backward()


@scenario(world=3)
def test_a_table_may_grow_shrink_and_be_reshaped(rank):
    model = rank.wrap(Embedded())
    weight, bias = model.module.table.weight, model.module.stack.layers[0].bias
    for rows, bias_shape in [(6, (8,)), (9, (8,)), (4, (8,)), (4, (1, 8)), (6, (8,))]:
        model.zero_grad()
        weight.data = torch.arange(rows * 8.0).sin().view(rows, 8)
        bias.data = bias.data.reshape(bias_shape)
        for _ in range(3):
            train(rank, model, tied)
        assert model.stats().last.late_gradients == 0


@scenario()
def test_a_table_that_grows_on_one_rank_is_named(rank):
    model = rank.wrap(Embedded())
    train(rank, model, tied)
    model.zero_grad()
    if rank.index == 1:
        model.module.table.weight.data = torch.ones(9, WIDTH)
    with pytest.raises(SyncError, match=r"'table\.weight' is float64 \[6, 8\] on cpu on rank 0"):
        tied(model, rank.index)


class Boxed(torch.Tensor):
    """A wrapper subclass, like torchao's weights. What is computed from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    KEEPS_TYPE = (torch.ops.aten.detach.default, torch.ops.aten.clone.default)

    def __new__(cls, inner):
        boxed = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        boxed.inner = inner
        return boxed

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        unboxed, named = tree_map_only(cls, lambda boxed: boxed.inner, (args, kwargs or {}))
        result = func(*unboxed, **named)
        if func._schema.is_mutable:
            return args[0]
        return cls(result) if func in cls.KEEPS_TYPE else result


@pytest.mark.parametrize("gradients", ["plain", "boxed"])
def test_tensor_subclasses_are_broadcast_and_averaged(gradients, transport):
    def step(model, index):
        with no_sync(model):
            plain(model, index + 10)
        model(batch(index), range(6 - index)).square().sum().backward()

    def body(rank):
        twin = Stack()
        module = copy.deepcopy(twin)
        for layer in module.layers:
            layer.weight = nn.Parameter(Boxed(layer.weight.detach() + rank.index))
            if gradients == "boxed":
                layer.weight.register_hook(lambda grad: Boxed(grad.contiguous()))
        late = module.layers[0].weight.requires_grad_(False)
        model = rank.wrap(module)
        late.requires_grad_(True)
        model.check_replicas()
        replicas = [copy.deepcopy(twin) for _ in range(rank.world)]
        for index, replica in enumerate(replicas):
            step(replica, index)
        for _ in range(4):
            model.zero_grad()
            step(model, rank.index)
            require_mean(bare(model), replicas, None)
        assert isinstance(late.grad, Boxed) == (gradients == "boxed")
        late.inner.add_(rank.index)
        with pytest.raises(SyncError, match=r"layers\.0\.weight"):
            model.check_replicas()

    run_scenario(body)


@pytest.mark.parametrize("steps_before", [None, 0, 2])
def test_a_plain_tensor_that_stays_in_the_module_is_averaged(steps_before, transport):
    def make_plain(module):
        layer = module.layers[2]
        layer._parameters["weight"] = layer.weight.detach().clone().requires_grad_()

    def body(rank):
        module, twin = Stack(), Stack()
        if steps_before is None:
            make_plain(module)
        model = rank.wrap(module)
        if steps_before is not None:
            for _ in range(steps_before):
                train(rank, model)
            make_plain(module)
        twin.load_state_dict(module.state_dict())
        for index in range(rank.world):
            (twin(batch(index)).square().sum() / rank.world).backward()
        for _ in range(2):
            model.zero_grad()
            model(batch(rank.index)).square().sum().backward()
            torch.testing.assert_close(module.layers[2].weight.grad, twin.layers[2].weight.grad)

    run_scenario(body)
