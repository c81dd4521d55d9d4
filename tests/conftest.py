import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Any other check would break CUDA after a fork.

import pytest
import torch
import torch._dynamo  # DDP imports it lazily: pay once, before any rank is forked.

from flexreduce._build import load

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)  # Thread pools do not survive a fork.
load()
pytest.register_assert_rewrite("support")


@pytest.fixture(params=[pytest.param("shared_memory", marks=pytest.mark.slow), "process_group"])
def transport(request, monkeypatch):
    """Runs a test once on each transport. A test without this fixture uses shared memory."""
    monkeypatch.setenv("FLEXREDUCE_SHM", "1" if request.param == "shared_memory" else "0")
    return request.param
