import lightning
import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from flexreduce import FlexDDP
from flexreduce.integrations.lightning import FlexDDPFabricStrategy, FlexDDPStrategy
from support import cases
from support.frameworks import assert_mean_of_local, clean_copy, pose_as_torchrun
from support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("transport")


def fit(module_class, **options):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        module = module_class()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world,
            strategy=FlexDDPStrategy(**options),
            precision="64-true",
            max_epochs=2,
            barebones=True,
        )
        trainer.fit(module, DataLoader(torch.randn(24, 8), batch_size=4))
        return module.checks

    return run_ranks(body)


def generator_loss(gan, real):
    return softplus(-gan["critic"](gan["generator"](real.flip(1)))).mean()


def critic_loss(gan, real):
    fake = gan["generator"](real.flip(1)).detach()
    return softplus(gan["critic"](fake) - gan["critic"](real)).mean()


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.checks = False, 0
        self.gan = nn.ModuleDict({"generator": cases.block(), "critic": cases.block()})

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in self.gan.values()]

    def training_step(self, real):
        for optimizer, loss_of in zip(
            self.optimizers(), [generator_loss, critic_loss], strict=True
        ):
            with optimizer.toggle_model():
                self.zero_grad()
                loss_of(twin := clean_copy(self.gan), real).backward()
                self.manual_backward(loss_of(self.gan, real))
                assert_mean_of_local(self.gan, twin)
                optimizer.step()
                self.checks += isinstance(self.trainer.model, FlexDDP)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_a_gan_under_manual_optimisation(options):
    assert fit(Gan, **options) == [12, 12]


class Thawing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.checks = cases.Net(), []
        self.net.layers.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_epoch_start(self):
        self.net.layers.requires_grad_(self.current_epoch > 0)

    def training_step(self, rows):
        self.twin = clean_copy(self.net)
        self.twin(rows).square().mean().backward()
        return self.net(rows).square().mean()

    def on_after_backward(self):
        assert_mean_of_local(self.net, self.twin)
        self.checks.append(self.net.layers[0][0].weight.grad is not None)


def test_a_backbone_unfrozen_mid_run():
    assert fit(Thawing) == [[False] * 3 + [True] * 3] * 2


def test_fabric_accumulates_on_a_changing_graph():
    def body(rank, world):
        pose_as_torchrun(rank, world)
        fabric = lightning.Fabric(
            accelerator="cpu", devices=world, strategy=FlexDDPFabricStrategy(), precision="64-true"
        )
        fabric.launch()
        twin = clean_copy(raw := cases.Net())
        model = fabric.setup(raw)
        torch.manual_seed(rank)
        for step in range(12):
            rows, how = cases.batch(), {"path": cases.random_layers(), "run": cases.reentrant}
            twin(rows, **how).square().mean().backward()
            with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                fabric.backward(model(rows, **how).square().mean())
            if step % 2:
                assert_mean_of_local(raw, twin)
                raw.zero_grad()
                twin.zero_grad()
        return next(m for m in model.modules() if isinstance(m, FlexDDP)).stats().rounds

    assert run_ranks(body) == [6, 6]
