"""Lightning on FlexDDP. Each backward of a GAN reaches only half of its parameters.

torchrun --standalone --nproc-per-node 2 examples/with_lightning.py
"""

from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

from flexreduce import FlexDDP
from flexreduce.integrations.lightning import FlexDDPStrategy


class Gan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(8, 8), nn.Linear(8, 1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]

    def training_step(self, batch: list[Tensor]) -> None:
        optimizers: Any = self.optimizers()
        (real,) = batch
        fake = self.generator(torch.randn_like(real))
        self.descend(optimizers[0], softplus(-self.critic(fake)))
        self.descend(optimizers[1], softplus(self.critic(fake.detach()) - self.critic(real)))

    def descend(self, optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()

    def on_train_end(self) -> None:
        wrapper = self.trainer.model
        assert isinstance(wrapper, FlexDDP)
        wrapper.check_replicas()
        print(type(wrapper).__name__, "kept the replicas identical")


trainer = lightning.Trainer(strategy=FlexDDPStrategy(), devices=2, max_epochs=1, barebones=True)
trainer.fit(Gan(), DataLoader(TensorDataset(torch.randn(80, 8) + 3), batch_size=4))
