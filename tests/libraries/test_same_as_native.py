"""Real packages that build on DDP. Each program must end in the same weights under both wrappers.

The packages are imported inside the ranks, since only `make test-libraries` installs them.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import flexreduce
from support.faults import our_warnings
from support.ranks import run_ranks

pytestmark = pytest.mark.libraries

STEPS = 4


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def data(step, *shape):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(*shape, generator=generator)


def values(tensors):
    return [torch.empty(each.shape).copy_(each.detach()).numpy() for each in tensors]


def check_same_as_native(program, tolerance=1e-5):
    """`program()` returns the tensors to compare, and the wrappers that it made."""

    def run(is_patched):
        def body(rank, world):
            with flexreduce.patch() if is_patched else nullcontext(), our_warnings() as texts:
                tensors, wrappers = program()
            assert not texts, texts
            assert wrappers
            for wrapper in wrappers:
                assert isinstance(wrapper, flexreduce.FlexDDP) == is_patched
            return values(tensors)

        return run_ranks(body, deadline=240)

    for ours, natives in zip(run(True), run(False), strict=True):
        for own, native in zip(ours, natives, strict=True):
            np.testing.assert_allclose(own, native, rtol=tolerance, atol=tolerance)


def train(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()


def wrappers_in(module):
    return [each for each in module.modules() if isinstance(each, DistributedDataParallel)]


@pytest.mark.parametrize("recipe", ["int8_mixed_precision", "bitnet", "float8"])
def test_torchao(recipe):
    def program():
        from torchao import float8, quantize_
        from torchao.prototype import quantized_training

        module = mlp(32)
        if recipe == "float8":
            float8.convert_to_float8_training(
                module, config=float8.Float8LinearConfig(emulate=True)
            )
        else:
            quantize_(module, getattr(quantized_training, f"{recipe}_training")())
        model = DistributedDataParallel(module)
        train(model, lambda step: model(data(step, 32, 32)).square().mean())
        return [module(data(9, 32, 32))], [model]

    check_same_as_native(program)


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "ghost"])
def test_opacus(clipping):
    def program():
        from opacus import PrivacyEngine

        model = DistributedDataParallel(mlp())
        loader = torch.utils.data.DataLoader(torch.arange(32), batch_size=8)
        is_ghost = clipping == "ghost"
        private, optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.05),
            criterion=nn.CrossEntropyLoss(),
            data_loader=loader,
            noise_multiplier=0.1,
            noise_generator=torch.Generator().manual_seed(0),
            max_grad_norm=[1.0] * 4 if clipping == "per_layer" else 1.0,
            clipping="flat" if is_ghost else clipping,
            grad_sample_mode="ghost" if is_ghost else "hooks",
            poisson_sampling=False,
        )
        criterion = rest[0] if is_ghost else nn.CrossEntropyLoss()
        train(model, lambda at: criterion(private(data(at, 8, 16)), torch.arange(8)), optimizer)
        return model.parameters(), [model]

    check_same_as_native(program)


def test_timm():
    """As its train.py does: accumulation, adaptive clipping, an average, and shared statistics."""

    def program():
        import timm
        from timm import optim, utils

        torch.set_default_dtype(torch.float64)
        module = timm.create_model("test_resnet", num_classes=4, drop_path_rate=0.1)
        average, model = utils.ModelEmaV3(module, decay=0.5), DistributedDataParallel(module)
        optimizer = optim.create_optimizer_v2(module, "sgd", lr=0.01)
        for step in range(2 * STEPS):
            with model.no_sync() if step % 2 == 0 else nullcontext():
                logits = model(data(step, 4, 3, 32, 32))
                nn.functional.cross_entropy(logits, torch.arange(4)).backward()
            if step % 2:
                utils.dispatch_clip_grad(module.parameters(), 0.1, mode="agc")
                optimizer.step()
                optimizer.zero_grad()
                average.update(model)
        utils.distribute_bn(model, dist.get_world_size(), reduce=True)
        return [*module.state_dict().values(), *average.parameters()], [model]

    check_same_as_native(program)


def test_timms_adahessian_runs_and_is_told_that_its_replicas_drift():
    def body(rank, world):
        from timm.optim import Adahessian

        model = flexreduce.FlexDDP(mlp())
        optimizer = Adahessian(model.parameters())
        with our_warnings() as texts:
            for step in range(STEPS):
                optimizer.zero_grad()
                model(data(step, 4, 16)).square().mean().backward(create_graph=True)
                optimizer.step()
        (text,) = texts
        assert "create_graph=True" in text
        with pytest.raises(flexreduce.SyncError, match="drifted"):
            model.check_replicas()

    run_ranks(body)


def test_ultralytics():
    """Its trainer wraps only on GPUs, so this takes its model, loss, average and DDP arguments."""

    def program():
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel
        from ultralytics.utils.torch_utils import ModelEMA

        module = DetectionModel("yolo11n.yaml", nc=2, verbose=False)
        module.args = get_cfg()
        model = DistributedDataParallel(
            module, find_unused_parameters=True, forward_sync_buffers=False
        )
        average = ModelEMA(model)

        def loss_of(step):
            count = (step + dist.get_rank()) % 3  # An image with no box leaves layers unused.
            batch = {
                "img": data(step, 2, 3, 64, 64).sigmoid(),
                "batch_idx": torch.arange(count).float(),
                "cls": torch.ones(count, 1),
                "bboxes": torch.full((count, 4), 0.5),
            }
            average.update(model)
            return model(batch)[0].sum()

        train(model, loss_of, torch.optim.SGD(model.parameters(), lr=1e-4))
        return [*module.state_dict().values(), *average.ema.parameters()], [model]

    check_same_as_native(program)


@pytest.mark.parametrize("kind", ["one model", "separate models"])
def test_mmengine(kind):
    def program():
        from mmengine.model import (
            BaseModel,
            MMDistributedDataParallel,
            MMSeparateDistributedDataParallel,
        )
        from mmengine.optim import OptimWrapper, OptimWrapperDict

        class Gan(BaseModel):
            def __init__(self):
                super().__init__()
                self.generator, self.discriminator = mlp(), mlp()

            def forward(self, inputs, mode):
                return {"loss": self.discriminator(self.generator(inputs)).square().mean()}

            def train_step(self, batch, optimizers):
                fake = self.generator(batch["inputs"])
                optimizers["d"].update_params(self.discriminator(fake.detach()).square().mean())
                self.discriminator.requires_grad_(False)
                optimizers["g"].update_params(-self.discriminator(fake).square().mean())
                self.discriminator.requires_grad_(True)
                return {}

        def optimizer_of(module, **options):
            return OptimWrapper(torch.optim.SGD(module.parameters(), lr=0.05), **options)

        gan = Gan()
        if kind == "one model":
            model = MMDistributedDataParallel(module=gan)
            optimizers = optimizer_of(gan, accumulative_counts=2, clip_grad={"max_norm": 0.1})
            optimizers.initialize_count_status(model, 0, STEPS)
        else:
            model = MMSeparateDistributedDataParallel(gan)
            optimizers = OptimWrapperDict(
                g=optimizer_of(gan.generator), d=optimizer_of(gan.discriminator)
            )
        for step in range(STEPS):
            model.train_step({"inputs": data(step, 4, 16)}, optimizers)
        return gan.parameters(), [model] if kind == "one model" else wrappers_in(gan)

    check_same_as_native(program)


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
def test_torchrec(sharding):
    def program():
        import torchrec
        from torchrec.distributed import DistributedModelParallel, planner
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        class Recommender(nn.Module):
            def __init__(self):
                super().__init__()
                config = torchrec.EmbeddingBagConfig(
                    name="ids", embedding_dim=16, num_embeddings=10, feature_names=["item"]
                )
                self.tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
                self.dense = mlp()

            def forward(self, features):
                return self.dense(self.tables(features).values())

        module, sharders = Recommender(), [EmbeddingBagCollectionSharder()]
        plan = planner.EmbeddingShardingPlanner(
            planner.Topology(dist.get_world_size(), "cpu"),
            constraints={"ids": planner.ParameterConstraints(sharding_types=[sharding])},
        ).collective_plan(module, sharders, dist.group.WORLD)
        model = DistributedModelParallel(
            module, device=torch.device("cpu"), plan=plan, sharders=sharders
        )

        def features_of(step):
            ids = (data(step, 6).abs() * 3).long()
            return torchrec.KeyedJaggedTensor.from_lengths_sync(
                ["item"], ids, torch.tensor([2] * 3)
            )

        train(model, lambda step: model(features_of(step)).square().mean())
        return [*module.dense.parameters(), model(features_of(9))], [model._dmp_wrapped_module]

    check_same_as_native(program)


def pipeline_step(schedule_name, is_synced_by_hand=False):
    """Each rank is a pipeline of its own, with DDP across the ranks. Returns its stages."""
    from torch.distributed import pipelining

    alone = [dist.new_group([each]) for each in range(dist.get_world_size())][dist.get_rank()]
    count = 1 if schedule_name in ("ScheduleGPipe", "Schedule1F1B") else 2
    models = nn.Sequential(*(DistributedDataParallel(mlp()) for _ in range(count)))
    stages = [
        pipelining.PipelineStage(model, at, count, torch.device("cpu"), group=alone)
        for at, model in enumerate(models)
    ]
    schedule = getattr(pipelining, schedule_name)(
        stages if count > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(models.parameters(), lr=0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        schedule.step(data(step, 8, 16), target=data(step + 10, 8, 16))
        for model in models if is_synced_by_hand else ():
            model.sync_gradients()
        optimizer.step()
    return models


def check_pipeline(schedule_name, is_synced_by_hand=False):
    """Native DDP fails under some schedules, so the reference is the same model in one piece."""
    torch.manual_seed(0)
    with flexreduce.patch():
        models = pipeline_step(schedule_name, is_synced_by_hand)
    torch.manual_seed(0)
    whole = DistributedDataParallel(nn.Sequential(*(mlp() for _ in models)))
    train(whole, lambda at: nn.functional.mse_loss(whole(data(at, 8, 16)), data(at + 10, 8, 16)))
    torch.testing.assert_close(list(models.parameters()), list(whole.parameters()))


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_pipelining(schedule):
    run_ranks(lambda rank, world: check_pipeline(schedule))


def test_a_zero_bubble_schedule_is_refused_and_then_exact_with_sync_gradients():
    def body(rank, world):
        with pytest.raises(flexreduce.SyncError, match=r"autograd\.grad.*sync_gradients"):
            check_pipeline("ScheduleInterleavedZeroBubble")
        check_pipeline("ScheduleInterleavedZeroBubble", is_synced_by_hand=True)

    run_ranks(body)
