"""Jobs that are saved with torch.distributed.checkpoint, and resumed in new processes."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from sharded import oracle
from sharded.models import Stack
from sharded.scenarios import follow
from support.ranks import run_ranks

pytestmark = oracle.needs_support
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=0.01),
    "NAdam": partial(torch.optim.NAdam, lr=0.01),  # Its state does not start at zero.
    "SGD": partial(torch.optim.SGD, lr=0.01, momentum=0.9, dampening=0.5),  # It counts no steps.
}
without_the_last_layer = follow(lambda rank, step: (rank, 2) if step else (0,))
with_all_layers = follow(lambda rank, step: range(4))


def take_step(model, bare, optimizers, step, number):
    oracle.check_step(model, bare, step, number)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def assert_same_training_state(model, bare, optimizers):
    for name, param in model.named_parameters():
        twin = bare.get_parameter(name)
        oracle.assert_close(param.detach().full_tensor(), twin, name)
        state, expected = optimizers[0].state.get(param, {}), optimizers[1].state.get(twin, {})
        assert state.keys() == expected.keys(), name
        for key, value in state.items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            oracle.assert_close(whole, expected[key], f"{key} of {name}")


@pytest.mark.parametrize(("kind", "world"), [("AdamW", 3), ("NAdam", 2), ("SGD", 1), ("SGD", 3)])
def test_resumed_job_equals_one_that_never_stopped(kind, world, tmp_path):
    def start():
        model, bare = oracle.twins(Stack)
        return model, bare, [OPTIMIZERS[kind](each.parameters()) for each in (model, bare)]

    def save(rank, world):
        model, bare, optimizers = start()
        for number in range(3):
            take_step(model, bare, optimizers, without_the_last_layer, number)
        weights, moments = get_state_dict(model, optimizers[0])
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "job")
        assert_same_training_state(model, bare, optimizers)
        if rank == 0:
            torch.save([bare.state_dict(), optimizers[1].state_dict()], tmp_path / "bare")

    def resume(rank, world):
        model, bare, optimizers = start()
        for target, saved in zip([bare, optimizers[1]], torch.load(tmp_path / "bare"), strict=True):
            target.load_state_dict(saved)
        weights, moments = get_state_dict(model, optimizers[0])
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "job")
        set_state_dict(model, optimizers[0], model_state_dict=weights, optim_state_dict=moments)
        assert_same_training_state(model, bare, optimizers)
        take_step(model, bare, optimizers, with_all_layers, 3)
        assert_same_training_state(model, bare, optimizers)

    run_ranks(save)
    run_ranks(resume, world)


def test_plain_state_dict_of_an_optimizer_resumes_too():
    def body(rank, world):
        model, bare = oracle.twins(Stack)
        optimizers = [OPTIMIZERS["NAdam"](each.parameters()) for each in (model, bare)]
        take_step(model, bare, optimizers, without_the_last_layer, 0)
        saved, optimizers[0] = optimizers[0].state_dict(), OPTIMIZERS["NAdam"](model.parameters())
        optimizers[0].load_state_dict(saved)
        take_step(model, bare, optimizers, with_all_layers, 1)
        assert_same_training_state(model, bare, optimizers)

    run_ranks(body)


@oracle.in_ranks()
def test_a_rank_with_an_empty_shard_of_a_placeholder_lists_states_in_one_order(rank, world):
    def build():
        model = Stack()
        model.unused = torch.nn.Parameter(torch.ones(1, 2))
        return model

    model, bare = oracle.twins(build)
    optimizers = [OPTIMIZERS["SGD"](each.parameters()) for each in (model, bare)]
    take_step(model, bare, optimizers, with_all_layers, 0)
    optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert list(optimizers[0].state_dict()["state"]) == [*range(len([*bare.parameters()]))]


@pytest.mark.parametrize("kind", ["NAdam", "ASGD"])
def test_optimizer_with_no_hooks_takes_the_first_step_of_an_unused_layer(kind):
    def whole(value):
        return value.full_tensor() if isinstance(value, DTensor) else value

    def body(rank, world):
        model, bare = oracle.twins(Stack)
        optimizers = [getattr(torch.optim, kind)(each.parameters()) for each in (model, bare)]
        take_step(model, bare, optimizers, without_the_last_layer, 0)
        resumed = copy.deepcopy(bare)
        plain = getattr(torch.optim, kind)(resumed.parameters())
        plain.load_state_dict(tree_map(whole, optimizers[0].state_dict()))
        for each, optimizer in [(resumed, plain), (bare, optimizers[1])]:
            oracle.replay(with_all_layers, each, 0, 1)
            optimizer.step()
        oracle.assert_close(resumed.layers[3].up.weight, bare.layers[3].up.weight, "the weight")

    run_ranks(body)


def test_training_goes_on_during_an_asynchronous_save(tmp_path):
    def body(rank, world):
        group = torch.distributed.new_group()
        model, bare = oracle.twins(Stack)
        oracle.compare(model, bare, without_the_last_layer, steps=1)
        saving = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path, process_group=group)
        oracle.compare(model, bare, without_the_last_layer, steps=2)
        saving.result()

    run_ranks(body, timeout=20)
    assert (tmp_path / ".metadata").exists()
