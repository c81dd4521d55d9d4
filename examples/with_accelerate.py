"""Accelerate on FlexDDP. Each rank trains a different head on each step.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import Tensor, nn

import flexreduce


class MultiTask(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Linear(8, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(3))

    def forward(self, features: Tensor, task: int) -> Tensor:
        return self.heads[task](self.trunk(features).relu())


accelerator = Accelerator(cpu=not torch.cuda.is_available())
network = MultiTask()
optimizer = torch.optim.AdamW(network.parameters())

with flexreduce.patch():
    model, optimizer = accelerator.prepare(network, optimizer)

for step in range(10):
    task = (step + accelerator.process_index) % 3
    loss = model(torch.randn(4, 8, device=accelerator.device), task).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()

model.check_replicas()
print(type(model).__name__, "kept the replicas identical")
accelerator.end_training()
