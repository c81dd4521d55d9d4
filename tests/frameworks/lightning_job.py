"""A Lightning script whose layers change. It takes `spawn`, or LightningCLI's arguments."""

import sys
import time

import lightning
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import flexreduce
from support import cases
from support.frameworks import assert_mean_of_local, clean_copy


class Checked:
    """Compares each gradient with an unwrapped twin's. Rank 1 is slow in forward."""

    def __init__(self, delay: float = 0):
        super().__init__()
        self.net, self.delay = cases.Net(), delay

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return DataLoader(torch.randn(96, 8), batch_size=4)

    def training_step(self, rows):
        time.sleep(self.delay * self.global_rank)
        how = {"path": [self.global_rank, 3, 3], "run": cases.reentrant}
        self.twin = clean_copy(self.net)
        self.twin(rows, **how).square().mean().backward()
        return self.net(rows, **how).square().mean()

    def on_after_backward(self):
        self.options = self.trainer.model.reducer._options
        assert_mean_of_local(self.net, self.twin, 2e-2 if self.options.reduce_dtype else 1e-5)

    def on_train_end(self):
        options = self.options
        print(f"checked {options.reduce_dtype} {options.stall_seconds}\n", end="", flush=True)


class Unified(Checked, lightning.LightningModule):
    pass


class Standalone(Checked, pytorch_lightning.LightningModule):
    pass


def fit(package, module, strategy):
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
    package.Trainer(strategy=strategy, **options).fit(module)


def spawn():
    with flexreduce.patch(stall_seconds=11):
        fit(lightning, Unified(), "ddp_spawn")
    __import__("flexreduce.integrations.lightning")
    fit(pytorch_lightning, Standalone(), "flexddp_spawn")


def command_line():
    from lightning.pytorch.cli import LightningCLI

    LightningCLI(Unified)


if __name__ == "__main__":
    spawn() if sys.argv[1] == "spawn" else command_line()
