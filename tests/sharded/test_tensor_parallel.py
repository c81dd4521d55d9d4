"""Two data-parallel ranks by two tensor-parallel ones."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from flexreduce import SyncError, accumulate, fully_shard
from sharded import oracle
from sharded.models import Layer, Stack
from sharded.scenarios import layerdrop
from support.cases import batch
from support.oracle import assert_gradients, gradients_of
from support.ranks import run_ranks

pytestmark = oracle.needs_support


def twins():
    torch.set_default_dtype(torch.float64)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    bare = Stack()
    model = copy.deepcopy(bare)
    for layer in model.layers:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        fully_shard(parallelize_module(layer, mesh["tensor"], plan), mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"]), bare


def test_data_parallel_ranks_may_differ():
    def body(rank, world):
        model, bare = twins()
        for number in range(4):
            oracle.check_step(model, bare, layerdrop, number, data_ranks=(rank // 2, 2))
            model.zero_grad()
            bare.zero_grad()

    run_ranks(body, 4, timeout=20)


class Scaled(nn.Module):
    """A hook sums the scale's gradient over tensor-parallel ranks, as in Transformers' Qwen3."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = Layer(), Layer(), nn.Parameter(torch.ones(2))
        self.group = self.hook = None

    def forward(self, x, repeats):
        if self.group and not self.hook:
            self.hook = self.scale.register_post_accumulate_grad_hook(
                lambda scale: dist.all_reduce(scale.grad, group=self.group)
            )
        x = x + self.first.down((self.first.up(x).unflatten(1, (-1, 2)) * self.scale).flatten(1))
        for _ in range(repeats):
            x = self.second(x)
        return x


@oracle.in_ranks(4)
def test_a_gradient_is_not_reduced_while_its_hook_waits_to_sum_it(rank, world):
    torch.set_default_dtype(torch.float64)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = copy.deepcopy(bare := Scaled())
    model.group = mesh.get_group("tensor")
    parallelize_module(
        model, mesh["tensor"], {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["data"])

    def step(model, rank, number):
        repeats = 0 if number < 4 else 2 if number < 6 else 2 * rank
        return oracle.backward(model(batch().requires_grad_(), repeats))

    for number in range(8):
        oracle.check_step(model, bare, step, number, data_ranks=(rank // 2, 2))
        model.zero_grad()
        bare.zero_grad()


@oracle.in_ranks(4)
def test_accumulate_counts_tensor_parallel_ranks_once_beside_a_unit_on_all_ranks(rank, world):
    (model, bare), (tower, bare_tower) = twins(), oracle.twins(Stack)
    everyones = [[batch(), batch()], [batch(), batch()]]
    for each in (tower, *tower.layers, model, *model.layers):
        each.set_gradient_divide_factor(1.0)  # The loop overrides it.
    step = accumulate([tower, model], everyones[rank // 2])
    for x in step:
        model(tower(x)).square().mean().backward()
    assert step.total_weight == 4
    for x in (*everyones[0], *everyones[1]):
        (bare(bare_tower(x)).square().mean() / 4).backward()
    assert_gradients(model, gradients_of(bare))
    assert_gradients(tower, gradients_of(bare_tower))

    # Nothing shows whether a unit whose every parameter is split holds experts.
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    split = parallelize_module(nn.Linear(4, 4), mesh["tensor"], ColwiseParallel())
    fully_shard(split, mesh=mesh["data"])
    with pytest.warns(RuntimeWarning, match=r"holds experts.*set_gradient_divide_factor\(4\)"):
        assert accumulate([tower, split], [0]).total_weight == 4


@pytest.mark.parametrize("other_order", [(0, 2), (0,)], ids=["another layer", "fewer layers"])
def test_tensor_parallel_ranks_that_differ_are_named(other_order):
    def body(rank, world):
        model, _ = twins()
        with pytest.raises(SyncError, match=r"rank 2 is at allreduce .* in 'layers\.1'"):
            oracle.backward(model(batch(), other_order if rank == 3 else (0, 1)))

    run_ranks(body, 4, deadline=30)
