"""Lightning Fabric on FlexDDP. One layer runs several times under reentrant checkpoints.

torchrun --standalone --nproc-per-node 2 examples/with_fabric.py
"""

import torch
from lightning import Fabric
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP
from flexreduce.integrations.lightning import FlexDDPFabricStrategy


class Looped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.block = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, features: Tensor, depth: int) -> Tensor:
        hidden = self.embed(features)
        for _ in range(depth):
            hidden = checkpoint(self.block, hidden, use_reentrant=True).tanh()
        return hidden


fabric = Fabric(strategy=FlexDDPFabricStrategy(), devices=2)
fabric.launch()
network = Looped()
model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters()))

for step in range(10):
    depth = (step + fabric.global_rank) % 4
    fabric.backward(model(torch.randn(4, 8, device=fabric.device), depth).square().mean())
    optimizer.step()
    optimizer.zero_grad()

wrapper = next(module for module in model.modules() if isinstance(module, FlexDDP))
wrapper.check_replicas()
print("FlexDDP kept the replicas identical")
