"""A script written for native DDP, where it fails because one layer is never used.

torchrun --standalone --nproc-per-node 2 -m flexreduce run examples/unchanged_ddp.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head, self.pooler = nn.Linear(8, 2), nn.Linear(8, 8)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features)


dist.init_process_group("gloo")
model = DDP(Classifier())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"Trained with {type(model).__name__}")
dist.destroy_process_group()
