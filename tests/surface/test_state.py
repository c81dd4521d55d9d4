"""Buffers, copies, pickles and checkpoints."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP
from support import cases
from support.cases import batch
from support.oracle import Subject
from support.ranks import run_ranks


def normed():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


def as_lists(state):
    return {key: value.tolist() for key, value in state.items()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("options", [{}, {"broadcast_buffers": False}])
def test_buffers_go_as_under_ddp(options, transport):
    def buffers_by_step(wrapper, rank):
        torch.manual_seed(rank)
        model, history = wrapper(normed(), **options), []
        for step in range(6):
            if step == 2:
                with model.no_sync():
                    model(batch()).sum().backward()
            if step == 4:
                with torch.no_grad():
                    model(batch())
            model(batch()).sum().backward()
            history.append(as_lists(dict(model.named_buffers())))
        return history

    def body(rank, world):
        assert buffers_by_step(FlexDDP, rank) == buffers_by_step(DistributedDataParallel, rank)

    run_ranks(body)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_a_copy_trains_apart_and_keeps_its_options(duplicate, transport):
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        buckets = subject.model.stats().last.buckets_launched
        if rank == 0:
            duplicate(subject.model)  # One rank alone may do this.
        original, subject.model = subject.model, duplicate(subject.model)
        subject.raw = subject.model.module
        original.zero_grad()
        subject.check_steps(4, cases.reentrant_layerdrop.step)
        subject.check_steps()
        assert all(parameter.grad is None for parameter in original.parameters())
        assert subject.model.stats().last.buckets_launched == buckets > 1
        assert subject.model.stats().transport == transport

    run_ranks(body)


def test_a_pickle_holds_no_class_of_ours_but_the_wrapper():
    """So that a later release may move or change anything else, and still open it."""

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            self.found.add(f"{module}.{name}")
            return super().find_class(module, name)

    def body(rank, world):
        recorder = Recorder(io.BytesIO(pickle.dumps(FlexDDP(normed()))))
        recorder.found = set()
        recorder.load()
        return [name for name in recorder.found if "flexreduce" in name]

    assert run_ranks(body, world=1) == [["flexreduce.ddp.FlexDDP"]]


@pytest.mark.parametrize(
    ("saver", "loader"), [(FlexDDP, DistributedDataParallel), (DistributedDataParallel, FlexDDP)]
)
def test_state_is_interchangeable_with_ddps(saver, loader, tmp_path):
    def trained(wrapper, seed):
        torch.manual_seed(seed)
        model = wrapper(normed())
        optimizer = torch.optim.AdamW(model.parameters())
        model(batch()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    def body(rank, world):
        saved, plain, sharded = trained(saver, 0), trained(loader, 1), trained(loader, 2)
        plain[0].load_state_dict(saved[0].state_dict())
        dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
        state = dict(zip("mo", get_state_dict(*sharded), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(*sharded, model_state_dict=state["m"], optim_state_dict=state["o"])
        for model in (plain[0], sharded[0]):
            assert as_lists(model.state_dict()) == as_lists(saved[0].state_dict())
        torch.testing.assert_close(sharded[1].state_dict()["state"], saved[1].state_dict()["state"])

    run_ranks(body)
