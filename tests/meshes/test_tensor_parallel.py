"""FlexDDP over two replicas, each of which is split over two ranks."""

import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor

from flexreduce import FlexDDP, SyncError
from meshes.model import Batch, Subject, bare_model, expected_gradients, grid
from sharded.oracle import in_ranks
from support.oracle import set_gradients
from support.ranks import run_ranks


def dropping(rank):
    return Batch(rank, denses=[(0, 1), (1,)][rank])


def train(subject, steps=3):
    """Its optimizer is made after wrapping, as DDP needs with `device_mesh`."""
    modules = subject.model, subject.bare
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in modules]
    for _ in range(steps):
        set_gradients(subject.bare, subject.check_step(dropping, tolerance=1e-7))
        for optimizer in optimizers:
            optimizer.step()
    subject.model.check_replicas()


def test_with_a_process_group_parameters_stay_dtensors(transport):
    def body(rank, world):
        subject = Subject(1, 2)
        train(subject)
        dense = subject.raw.layers[0].dense
        assert all(
            isinstance(p, DTensor) and isinstance(p.grad, DTensor) for p in dense.parameters()
        )
        assert subject.model.stats().transport == transport
        # The mean stays in its bucket, and one that the user keeps is left alone.
        address = dense.up.weight.grad.to_local().data_ptr()
        subject.check_step(dropping)
        assert dense.up.weight.grad.to_local().data_ptr() == address
        kept, values = dense.up.weight.grad, dense.up.weight.grad.to_local().clone()
        subject.check_step()
        assert torch.equal(kept.to_local(), values)

    run_ranks(body, 4)


@in_ranks(4)
def test_with_a_device_mesh_parameters_are_plain_shards_and_the_state_dict_is_whole(rank, world):
    subject = Subject(1, 2, device_mesh=grid(1, 2).mesh["dp"])
    with torch.inference_mode():
        subject.model(Batch(0))
    train(subject)
    state = subject.raw.state_dict()
    assert list(state) == list(subject.bare.state_dict())
    assert all(type(each) is torch.Tensor for each in state.values())
    assert isinstance(subject.raw.layers[0].dense.up.weight, DTensor)

    subject.raw.load_state_dict(copy.deepcopy(state), assign=True)
    subject.check_step(lambda rank: Batch(rank, checkpoints=True), tolerance=1e-7)
    for module in (subject.raw, subject.bare):
        module.layers[1].dense.requires_grad_(False)
    subject.check_step(tolerance=1e-7)


@in_ranks(4)
def test_shards_start_from_the_first_replica_and_other_shards_are_refused(rank, world):
    layout = grid(1, 2)
    raw = layout.spread(bare_model())
    raw.layers[0].requires_grad_(False)
    for parameter in raw.parameters():
        parameter.detach().fill_(rank)
    with pytest.raises(SyncError, match=r"'layers.0.dense.up.weight' .* same shard, as process_gr"):
        FlexDDP(raw)
    layout.wrap(raw)
    for each in raw.parameters():
        assert ((each.to_local() if isinstance(each, DTensor) else each) == rank % 2).all()


@in_ranks(4)
def test_dtensors_meet_the_other_features(rank, world):
    subject = Subject(1, 2)
    model, raw, own = subject.model, subject.raw, Batch(subject.grid.rank)
    parameters = list(raw.parameters())
    for parameter, grad in zip(parameters, torch.autograd.grad(raw(own), parameters), strict=True):
        parameter.grad = grad  # Those of the gains are still partial sums.
    model.sync_gradients()
    subject.grid.assert_gradients(raw, expected_gradients(subject.bare, [[Batch(0)], [Batch(1)]]))

    with model.join():
        for step in range(3 + subject.grid.rank):
            raw.zero_grad()
            model(Batch(step)).backward()
    if subject.grid.rank == 1:
        subject.grid.assert_gradients(raw, expected_gradients(subject.bare, [[Batch(3)], []]))

    hooked = Subject(1, 2)
    hooked.model.register_comm_hook(hooked.model.process_group, allreduce_hook)
    for _ in range(3):
        hooked.check_step(dropping)


@in_ranks(4)
def test_an_edit_of_a_dtensor_that_has_been_sent_is_refused(rank, world):
    subject = Subject(1, 2, bucket_cap_mb=0.0001)
    for _ in range(4):
        subject.check_step()
    sent = subject.raw.layers[2].dense.up.weight
    subject.raw.stem.bias.register_hook(lambda grad: (sent.grad.mul_(2), grad)[1])
    with pytest.raises(SyncError, match=r"'layers.2.dense.up.weight' .* changed during backward"):
        subject.check_step()
