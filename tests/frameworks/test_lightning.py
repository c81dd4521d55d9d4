import pickle

import lightning
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, IterableDataset

from flexreduce import FlexDDP
from flexreduce.integrations import pytorch_lightning as other_package
from flexreduce.integrations.lightning import FlexDDPFabricStrategy, FlexDDPStrategy
from support import cases
from support.frameworks import assert_mean_of_local, clean_copy, pose_as_torchrun
from support.oracle import gradients_of, mean_of, set_gradients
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


def rows_of(rank):
    """A batch of zeros is one that the module skips. Both ranks skip their second."""
    torch.manual_seed(rank)
    return [torch.randn(2, 8) * used for used in [(1, 0, 0, 1, 1), (0, 0, 1)][rank]]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Skipping:
    def configure_optimizers(self):
        if not isinstance(self.trainer.fit_loop._data_source.instance.dataset, Stream):
            assert self.trainer.estimated_stepping_batches == 10
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def training_step(self, rows):
        self.log("size", rows.norm(), sync_dist=True)
        loss = self.net(rows).square().mean() if rows.any() else None
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        if loss is None:
            self.manual_backward(torch.zeros((), requires_grad=True))
        else:
            self.manual_backward(loss, inputs=list(self.parameters()))
        self.optimizers().step()

    def validation_step(self, rows):
        self.log("held_out", self.net(rows).norm(), sync_dist=True)


@pytest.mark.parametrize(
    ("dataset", "accumulated", "is_automatic", "package"),
    [
        (list, 1, True, lightning),
        (Stream, 2, True, pytorch_lightning),
        (list, 1, False, lightning),
    ],
)
def test_a_step_may_return_none_and_loaders_may_differ(dataset, accumulated, is_automatic, package):
    def train_in_one_process(net):
        optimizer, everyones = (
            torch.optim.AdamW(net.parameters(), lr=0.01),
            [rows_of(0), rows_of(1)],
        )
        for start in 2 * [*range(0, 5, accumulated)]:
            gradients = []
            for rows in (each for own in everyones for each in own[start : start + accumulated]):
                if rows.any():
                    (twin := clean_copy(net))(rows).square().mean().backward()
                    gradients.append(gradients_of(twin))
            set_gradients(net, mean_of(gradients, 2 * accumulated))
            optimizer.step()
        return net

    def body(rank, world):
        pose_as_torchrun(rank, world)
        module = type("Module", (Skipping, package.LightningModule), {})()
        module.net, module.automatic_optimization = cases.Net(), is_automatic
        expected = train_in_one_process(clean_copy(module.net))
        strategy = FlexDDPStrategy if package is lightning else other_package.FlexDDPStrategy
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = package.Trainer(
            accelerator="cpu",
            devices=world,
            strategy=strategy(),
            precision="64-true",
            max_epochs=2,
            accumulate_grad_batches=accumulated,
            use_distributed_sampler=False,
            **quiet,
        )
        loader = DataLoader(dataset(rows_of(rank)), batch_size=None)
        trainer.fit(module, loader, DataLoader(rows_of(0), batch_size=None))
        assert trainer.train_dataloader is loader and "held_out" in trainer.callback_metrics
        torch.testing.assert_close(module.net.state_dict(), expected.state_dict())

    run_ranks(body, timeout=20)


class Resumable:
    """Lightning saves only rank 0's state of a loader, so this one's has every rank's position."""

    def __init__(self, rows):
        self.rows, self.start, self.position = rows, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return map(self.fetch, self.rows[self.position :])

    def fetch(self, rows):
        self.position += 1
        return rows

    def state_dict(self):
        dist.all_gather_object(positions := [None] * dist.get_world_size(), self.position)
        return {"positions": positions}

    def load_state_dict(self, state):
        self.start = state["positions"][dist.get_rank()]

    def __len__(self):
        return len(self.rows)


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = cases.Net()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def training_step(self, rows):
        return self.net(rows).square().mean()


@pytest.mark.parametrize("lengths", [(6, 2), (2, 6)], ids=str)
def test_uneven_loaders_resume_in_the_middle_of_an_epoch(lengths, tmp_path):
    def fit_from(checkpoint, rank):
        module = Plain()
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=FlexDDPStrategy(),
            max_epochs=2,
            callbacks=[saving],
            logger=False,
            enable_progress_bar=False,
        )
        torch.manual_seed(rank)
        trainer.fit(module, Resumable(torch.randn(lengths[rank], 2, 8)), ckpt_path=checkpoint)
        assert pickle.loads(pickle.dumps(trainer)).global_step == 12
        return module.state_dict()

    def body(rank, world):
        pose_as_torchrun(rank, world)
        went_on = fit_from(None, rank)
        for step in (1, 4):  # Before the shorter loader has run out, and after.
            torch.testing.assert_close(fit_from(tmp_path / f"step={step}.ckpt", rank), went_on)

    run_ranks(body, timeout=20)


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
