import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.torch_version import TorchVersion

import flexreduce
from support.faults import our_warnings
from support.ranks import run_ranks


@pytest.fixture(autouse=True)
def old_torch(monkeypatch):
    if torch.__version__ >= (2, 13):
        monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))


def test_old_torch_is_refused_before_the_module_changes():
    module = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.13 or newer"):
        flexreduce.fully_shard(module)
    assert type(module) is nn.Linear


def test_the_patch_warns_once_and_leaves_fsdp2_working():
    def body(rank, world):
        model, mesh = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), init_device_mesh("cpu", (world,))
        with our_warnings() as texts, flexreduce.patch():
            for unit in (model[0], model):
                fsdp.fully_shard(unit, mesh=mesh)
        model(torch.ones(1, 2)).sum().backward()
        assert model[0].weight.grad is not None
        return texts

    (warning,) = run_ranks(body)[0]
    assert "trains on torch's own FSDP2" in warning
