"""A backward may reach a unit's weights by any tensor, and not only by the unit's outputs."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Shard

from sharded import oracle
from sharded.models import Layer, Stack
from sharded.oracle import in_ranks
from support.cases import DEPTH, WIDTH, batch, mse, random_layers
from support.ranks import run_ranks

pytestmark = [oracle.needs_support, pytest.mark.torch_internals]


class WithOuterHead(Stack):
    """The caller applies `outer`, as a chunked loss does."""

    def __init__(self, is_tied=False):
        super().__init__()
        self.outer = nn.Linear(WIDTH, WIDTH)
        if is_tied:
            self.outer.weight = self.stem.weight

    def own_units(self):
        return [*self.layers, self.outer]

    def listed_units(self):
        return [*self.layers, [self.stem, self.outer]]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@in_ranks()
def test_only_loss_is_an_activation_inside_a_unit(rank, world):
    def step(model, rank, number):
        seen = []
        with model.layers[1 + rank].down.register_forward_hook(lambda *call: seen.append(call[2])):
            model(batch())
        return oracle.backward(seen[0])

    oracle.train(Stack, step)


@in_ranks()
def test_output_is_a_view_that_is_edited_in_place(rank, world):
    class Viewing(Layer):
        def forward(self, x):
            return super().forward(x).view(-1, WIDTH)

    def step(model, rank, number):
        return oracle.backward(model(batch(), random_layers(), lambda layer, x: layer(x).mul_(2)))

    with pytest.warns(UserWarning, match="returned a view"):
        oracle.train(lambda: Stack(Viewing), step)


@in_ranks()
def test_gradient_penalty(rank, world):
    def step(model, rank, number):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, random_layers()).sum(), x, create_graph=True)
        return oracle.backward(slope)

    oracle.train(Stack, step)


@in_ranks()
def test_module_of_a_list_runs_again_and_is_no_output(rank, world):
    class TwoHeads(Stack):
        def forward(self, x, second):
            output = super().forward(x, range(2))
            second.append(self.head(self.layers[3](output)))
            return output

    def step(model, rank, number):
        second = []
        return oracle.backward(model(batch(), second) + second[0])

    oracle.train(TwoHeads, step, lambda model: [*model.layers[1:], [model.layers[0], model.head]])


@in_ranks()
def test_tied_head_outside_the_root_on_one_rank(rank, world):
    def step(model, rank, number):
        hidden = model(batch())
        chunks = hidden.chunk(2) if rank == number % 2 else ()
        loss = mse(hidden) + sum(mse(model.outer(chunk)) for chunk in chunks)
        oracle.meet(model)
        loss.backward()
        return loss

    oracle.train(lambda: WithOuterHead(is_tied=True), step, WithOuterHead.listed_units)


@in_ranks()
def test_tied_head_that_runs_just_before_a_step_is_gathered_anew(rank, world):
    outputs = []
    for each in oracle.twins(lambda: WithOuterHead(is_tied=True), WithOuterHead.listed_units):
        optimizer, x = torch.optim.SGD(each.parameters(), lr=0.5), torch.ones(2, WIDTH)
        each.outer(each(x)).square().mean().backward()
        with torch.no_grad():
            each.outer(x)
            optimizer.step()
            outputs.append(each.outer(x))
    oracle.assert_close(*outputs, "the output after the step")


@in_ranks()
def test_head_with_sync_off_has_a_backward_for_each_of_uneven_chunks(rank, world):
    def step(model, rank, number):
        hidden = model(batch(rows=6))
        detached = hidden.detach().requires_grad_()
        chunks = detached.chunk(1 + (rank + number) % 3)
        for chunk in chunks:
            oracle.set_sync(model.outer, chunk is chunks[-1])
            oracle.backward(model.outer(chunk))
        hidden.backward(detached.grad)
        return hidden

    oracle.train(WithOuterHead, step, WithOuterHead.own_units)


@pytest.mark.parametrize("replicas", [None, 2])
def test_weight_that_is_taken_with_full_tensor(replicas):
    def step(model, rank, number):
        weight = whole(model.outer.weight.t())
        return oracle.backward(model(batch()) @ weight)

    def body(rank, world):
        oracle.train(WithOuterHead, step, WithOuterHead.own_units, replicas, [True], steps=2)

    run_ranks(body, 2 * (replicas or 1), timeout=20)


@in_ranks()
def test_full_tensor_of_an_activation_keeps_its_meaning_beside_that_of_a_weight(rank, world):
    """DTensor gives each rank its own slice of that gradient, as if the others' rows were fixed."""
    mesh = oracle.device_mesh()

    def step(model, rank, number):
        features = model(batch()) @ whole(model.outer.weight).t()
        if isinstance(model.outer.weight, DTensor):
            everyones = DTensor.from_local(features, mesh, [Shard(0)]).full_tensor()
            features = everyones.chunk(world)[rank]
        return oracle.backward(features)

    oracle.train(WithOuterHead, step, WithOuterHead.own_units, reshards=[True], steps=2)


@in_ranks()
def test_wrong_recording_keeps_a_penalty_on_the_shards_of_a_skipped_layer(rank, world):
    def step(model, rank, number):
        shards = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
        penalty = sum(shard.square().sum() for shard in shards)
        loss = mse(model(batch(), range(DEPTH) if number < 4 else (0, 1, 3)))
        (loss + penalty).backward()
        return loss

    oracle.train(Stack, step, steps=5)


class Doubling(nn.Module):
    """A hook at its input doubles the gradient of its last layer."""

    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def double(self, _):
        self.last.weight.grad *= 2

    def forward(self, x, runs_inner):
        (x := x.clone()).register_hook(self.double)
        return self.last(self.inner(x) if runs_inner else x)


@in_ranks()
def test_wrong_recording_leaves_a_gradient_alone_until_its_units_backward_ends(rank, world):
    def step(model, rank, number):
        return oracle.backward(model(batch(), [0], lambda layer, x: layer(x, number == 4)))

    def units(model):
        return [model.layers[0].inner, model.layers[0]]

    oracle.train(lambda: Stack(Doubling), step, units, reshards=[True], steps=6)


@in_ranks()
def test_root_of_a_backward_is_a_gradient_edge(rank, world):
    def step(model, rank, number):
        loss = mse(model(batch(), random_layers()))
        torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones(()))
        return loss

    oracle.train(Stack, step, steps=2)


@in_ranks()
def test_model_that_is_frozen_in_its_first_forward_under_mixed_precision(rank, world):
    policy = fsdp.MixedPrecisionPolicy(torch.float32, torch.float64)
    model, bare = oracle.twins(Stack, mp_policy=policy, reshard_after_forward=True)
    model.requires_grad_(False)
    oracle.backward(model(batch().requires_grad_()))
    model.requires_grad_(True)
    oracle.check_step(
        model, bare, lambda m, *_: oracle.backward(m(batch()).double()), 0, tolerance=1e-5
    )
    assert all(param.grad.to_local().dtype == torch.float64 for param in model.parameters())
