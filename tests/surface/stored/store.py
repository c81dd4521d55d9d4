"""Writes what a user can store with the flexreduce that is importable, for later ones to open.

python tests/surface/stored/store.py FOLDER
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from flexreduce import FlexDDP

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8)).double()
model = FlexDDP(module, bucket_cap_mb=0.0005, stall_seconds=7, unused_rounds=0)
for _ in range(3):
    model.zero_grad()
    model(torch.randn(4, 8, dtype=torch.float64)).square().sum().backward()
model.zero_grad()

folder = Path(sys.argv[1])
torch.save(model, folder / "wrapper.pt")
torch.save(model.state_dict(), folder / "state_dict.pt")
(folder / "stats.pickle").write_bytes(pickle.dumps(model.stats()))
print(model.stats())
dist.destroy_process_group()
