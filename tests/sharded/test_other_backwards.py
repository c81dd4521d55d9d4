"""Which calls of backward count as a rank's part in a step."""

import time

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from sharded import oracle
from sharded.models import Stack
from sharded.oracle import in_ranks
from sharded.scenarios import layerdrop
from support.cases import WIDTH, batch, random_layers

pytestmark = oracle.needs_support


@in_ranks()
def test_backwards_that_train_no_sharded_model_may_be_uneven(rank, world):
    probe = nn.Linear(WIDTH, 1, dtype=torch.float64)
    guide, _ = oracle.twins(lambda: Stack().requires_grad_(False))

    def step(model, rank, number):
        output = model(batch(), random_layers())
        x = batch().requires_grad_()
        if rank == 0 and isinstance(model, FSDPModule):
            probe(output.detach()).sum().backward()
            guide(x).sum().backward()
            model(x).sum().backward(inputs=[x])
        return oracle.backward(output)

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_constant_loss_stands_in_for_any_backward_of_a_step(rank, world):
    def step(model, rank, number):
        first, second = (model(batch(), random_layers()) for _ in range(2))
        oracle.backward(first)
        return oracle.backward(second if rank else torch.zeros(1, requires_grad=True))

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_collective_in_backward_that_some_ranks_reach_before_any_model(rank, world):
    def step(model, rank, number):
        features = model(batch(), [0]) * 2
        features.register_hook(lambda _: oracle.meet(model))
        return oracle.backward(model(features, [1]) if rank else features)

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_backward_and_collectives_inside_a_compiled_function(rank, world):
    @torch.compile(backend="eager")
    def finish(loss):
        loss.backward()
        torch.distributed.barrier()

    def delay_reduce(layer, x):
        if rank == 1 and isinstance(layer, FSDPModule):
            output = layer(x)
            output.register_hook(lambda _: time.sleep(0.2))  # It runs after the unit's gather.
            return output
        return layer(x)

    def step(model, rank, number):
        loss = model(batch(), [0, *random_layers()], delay_reduce).sum()
        if not isinstance(model, FSDPModule):
            loss.backward()
            return loss
        loss.register_hook(lambda _: time.sleep(0.2 * rank))  # The peer then reports its wait.
        finish(loss)
        return loss

    oracle.train(Stack, step, reshards=[True], steps=2)


@in_ranks()
def test_wrapper_that_forwards_attributes_has_its_own_sync_gradients(rank, world):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Stack()

        def __getattr__(self, name):
            inner = self._modules["inner"]
            return inner if name == "inner" else getattr(inner, name)

        def forward(self, *args):
            return self.inner(*args)

    model, bare = oracle.twins(Wrapper, lambda model: [model.inner])
    oracle.compare(
        model, bare, lambda m, r, n: layerdrop(m, r, n) if r else oracle.skip_backward(m)
    )


@in_ranks()
def test_recording_of_a_backward_that_starts_in_a_frozen_model_reduces_nothing(rank, world):
    critic, _ = oracle.twins(lambda: Stack().requires_grad_(False))
    model, _ = oracle.twins(Stack)
    for _ in range(4):
        oracle.backward(critic(model(batch())))
    model.zero_grad()
    oracle.backward(critic(model(batch()).detach().requires_grad_()))
    assert all(param.grad is None for param in model.parameters())
