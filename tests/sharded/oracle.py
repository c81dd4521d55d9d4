"""Trains a sharded model beside bare replicas, which replay every rank's step and share nothing.

A step is ``step(model, rank, number)``. It returns a tensor, such as the loss, and finds torch
seeded from the rank and the number.
"""

import copy
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from flexreduce import fully_shard
from flexreduce._torch.fsdp_names import reason_to_refuse
from support.cases import mse
from support.oracle import assert_gradients, gradients_of, mean_of, set_gradients
from support.ranks import run_ranks

TOLERANCE = 1e-9
needs_support = pytest.mark.skipif(torch.__version__ < (2, 13), reason=str(reason_to_refuse()))


def in_ranks(world=2):
    """Makes a test of a function that takes the rank and the number of ranks."""

    def decorate(body):
        def test():
            run_ranks(body, world, timeout=20)

        return test

    return decorate


def device_mesh(replicas=None):
    device, world = torch.get_default_device().type, dist.get_world_size()
    if replicas is None:
        return init_device_mesh(device, (world,))
    shape = (replicas, world // replicas)
    return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))


def is_sharded(module):
    return all(isinstance(p, DTensor) and p.placements[-1].is_shard() for p in module.parameters())


def backward(output):
    loss = mse(output)
    loss.backward()
    return loss


def set_sync(model, enabled):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(enabled)


def skip_backward(model):
    if isinstance(model, FSDPModule):
        model.sync_gradients()
    return torch.zeros(())


def meet(model):
    """A collective of the user's own, as for averaging a metric."""
    if isinstance(model, FSDPModule):
        count = torch.ones(())
        dist.all_reduce(count)
        assert count == dist.get_world_size(), "the user's all-reduce met another collective"


def twins(build, units=attrgetter("layers"), mesh=None, **options):
    """A sharded model, and a bare one with the same weights."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    bare = build()
    model, mesh = copy.deepcopy(bare), mesh or device_mesh()
    for unit in [*units(model), model]:
        fully_shard(unit, mesh=mesh, **options)
    assert isinstance(model, FSDPModule) and fully_shard.state(model) is model._get_fsdp_state()
    return model, bare


def replay(step, model, rank, number):
    torch.manual_seed(1000 * (number + 1) + rank)
    return step(model, rank, number).detach()


def assert_close(got, want, what, tolerance=TOLERANCE):
    got, want = got.cpu(), want.cpu()
    assert got.shape == want.shape, what
    assert torch.allclose(got, want, rtol=tolerance, atol=tolerance), (
        f"{what} is off by {(got - want).norm() / want.norm():.1e} of its norm"
    )


def check_step(model, bare, step, number, tolerance=TOLERANCE, data_ranks=None):
    """Leaves the mean in both models. `data_ranks` replaces the world's rank and size."""
    rank, world = data_ranks or (dist.get_rank(), dist.get_world_size())
    replicas = [copy.deepcopy(bare) for _ in range(world)]
    results = [replay(step, replica, at, number) for at, replica in enumerate(replicas)]
    result = replay(step, model, rank, number)
    assert_close(result.to(results[rank].dtype), results[rank], f"step {number}: result", tolerance)
    assert is_sharded(model) or data_ranks, f"step {number}: some parameters are still whole"
    expected = mean_of([gradients_of(each) for each in replicas])
    assert_gradients(model, expected, tolerance)
    set_gradients(bare, expected)


def compare(model, bare, step, steps=4, **how):
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01, eps=1e-6) for m in (model, bare)]
    for number in range(steps):
        check_step(model, bare, step, number, **how)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, param in model.named_parameters():
        assert_close(param.detach().full_tensor(), bare.get_parameter(name), name)


def train(build, step, units=attrgetter("layers"), replicas=None, reshards=(True, False), steps=4):
    mesh = device_mesh(replicas)
    for reshard in reshards:
        compare(*twins(build, units, mesh, reshard_after_forward=reshard), step, steps)
