import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion

from flexreduce import fully_shard


def test_old_torch_is_refused_before_the_module_changes(monkeypatch):
    if torch.__version__ >= (2, 13):
        monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    module = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.13 or newer"):
        fully_shard(module)
    assert type(module) is nn.Linear
