"""What TorchRec and torchft ask of DDP, with small stand-ins. tests/libraries has the real ones."""

import copy
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward

from combinations.steps import (
    LAYERS,
    Stack,
    batch,
    is_wrapper,
    no_sync,
    plain,
    run_scenario,
    scenario,
    train,
    uneven,
)
from flexreduce import SyncError
from support.faults import our_warnings


def flushed(model, index):
    with no_sync(model):
        plain(model, index)
        model(batch(index, 1), LAYERS[index:]).sum().backward()
    if is_wrapper(model):
        model.reducer.prepare_for_backward([])
        model.reducer._delay_all_reduce()


@scenario(world=3)
def test_delay_all_reduce_averages_and_ends_the_step(rank):
    model = rank.wrap(Stack(buffers=True))
    with model.join():
        for active in uneven(rank, [3, 1, 4]):
            train(rank, model, flushed, active)
    train(rank, model, flushed)
    if rank.index == 0:
        plain(model.module, 0)
    train(rank, model)


@scenario()
def test_delay_all_reduce_inside_a_round_adds_no_other(rank):
    def step(model, index):
        output = model(batch(index))
        if is_wrapper(model):
            model.module.layers[0].bias.register_hook(lambda _: model.reducer._delay_all_reduce())
        output.square().sum().backward()

    model = rank.wrap(Stack())
    train(rank, model, step)
    assert model.stats().rounds == 1


def finished(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


class PythonGroup(dist.ProcessGroup):
    """It passes collectives on to `backend`, or with none, is a group of one."""

    def __init__(self, backend=None):
        super().__init__(*((backend.rank(), backend.size()) if backend else (0, 1)))
        self.backend = backend

    def allreduce(self, tensors, *options):
        if self.backend:
            return self.backend.allreduce(tensors, *options)
        return torch._C._distributed_c10d._create_work_from_future(finished(tensors))

    def broadcast(self, tensors, *options):
        return (
            self.backend.broadcast(tensors, *options) if self.backend else self.allreduce(tensors)
        )

    def getBackendName(self):
        return "python"


def leave_default_group(rank):
    store = dist.PrefixStore("replicas", dist.distributed_c10d._get_default_store())
    backend = dist.ProcessGroupGloo(store, rank.index, rank.world, timedelta(seconds=20))
    dist.destroy_process_group()
    return backend


def average_over(backend, bucket):
    backend.allreduce([bucket.buffer()]).wait()
    return finished(bucket.buffer().div_(backend.size()))


def replica(rank, module, backend, **options):
    model = rank.wrap(module, process_group=PythonGroup(), find_unused_parameters=True, **options)
    model.register_comm_hook(backend, average_over)
    return model


def shuffled(model, index):
    model(batch(index), (3, 5, 0, 4, 1, 2)).square().sum().backward()


def test_a_restarted_replica_matches_and_overlaps():
    def body(rank):
        backend, module = leave_default_group(rank), Stack(buffers=True)
        model = replica(rank, copy.deepcopy(module), backend)
        for number in range(5):
            if number == 2 and rank.index == 1:
                model = replica(rank, copy.deepcopy(module), backend)
            train(rank, model, shuffled)
        train(rank, model)
        assert model.stats().last.buckets_launched_early > 0
        model.check_replicas()
        model.report()

    run_scenario(body)


def test_a_replica_gets_the_gradients_that_only_others_had():
    def step(model, index):
        model(batch(index), (0, 1 + index)).square().sum().backward()

    def body(rank):
        model = replica(rank, Stack(), leave_default_group(rank))
        for _ in range(3):
            train(rank, model, step)

    run_scenario(body, world=3)


def test_a_gradient_that_misses_the_hook_is_named():
    def body(rank):
        module = Stack()
        module.layers[2].bias.requires_grad_(False)
        model = replica(rank, module, leave_default_group(rank))
        module.requires_grad_(True)
        with our_warnings() as texts:
            plain(model, rank.index)
            train(rank, model)
        assert len(texts) == 1 and "'layers.2.bias' did not go through the comm hook" in texts[0]

    run_scenario(body)


def test_a_python_group_needs_no_default_group_and_no_store(transport):
    def body(rank):
        module = Stack(buffers=True)
        module.layers[0].bias.data += rank.index
        group = PythonGroup(leave_default_group(rank))
        model = rank.wrap(module, process_group=group, stall_seconds=0.2)
        model.check_replicas()
        for number in range(3):
            time.sleep(0.4 if number == rank.index else 0)
            train(rank, model, shuffled)
        module.layers[0].bias.data += rank.index
        with pytest.raises(SyncError, match="differs between rank 0 and rank 1"):
            model.check_replicas()

    run_scenario(body)


@scenario()
def test_an_ignored_parameter_may_have_an_optimizer_in_backward(rank):
    module = Stack()
    module._ddp_params_and_buffers_to_ignore = ["layers.0.bias"]
    table = module.layers[0].bias
    _apply_optimizer_in_backward(torch.optim.SGD, [table], {"lr": 0.1})
    before = table.tolist()
    model = rank.wrap(module)
    plain(model, rank.index)
    assert table.tolist() != before and model.stats().rounds == 1
