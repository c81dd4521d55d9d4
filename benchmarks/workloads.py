"""The models and steps that are timed. A step depends only on its number and the rank."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH = 384
BLOCKS = 8
TASKS = 12


@dataclass(frozen=True)
class Step:
    number: int
    rank: int
    tokens: int
    device: torch.device
    is_light: bool = False  # A small batch is enough to rank native DDP's settings.

    def dice(self, per_rank: bool = True) -> random.Random:
        return random.Random(f"{self.number} {self.rank if per_rank else ''}")

    def batch_size(self, on_cpu: int, on_gpu: int) -> int:
        return 1 if self.is_light else on_cpu if self.device.type == "cpu" else on_gpu


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Step], Tensor]
    # What native DDP can do with it: "static", "unused" (it needs that flag), or "fails".
    graph: str
    targets: tuple[float | None, float | None] = (None, None)  # On one host, and across a link.
    is_large: bool = False


class Blocks(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(count)
        )

    def forward(self, x: Tensor, path: Sequence[int], reentrant: bool | None) -> Tensor:
        x = self.stem(x)
        for index in path:
            block = self.blocks[index]
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return self.head(x)


def _through(
    choose: Callable[[Step], Sequence[int]], reentrant: bool | None = None
) -> Callable[[nn.Module, Step], Tensor]:
    def loss(model: nn.Module, step: Step) -> Tensor:
        x = torch.randn(1, step.tokens, WIDTH, device=step.device)
        return model(x, choose(step), reentrant).square().mean()

    return loss


def _layer_drop(step: Step, per_rank: bool = True) -> list[int]:
    dice = step.dice(per_rank)
    return [index for index in range(BLOCKS) if dice.random() < 0.5]


def _trunk_and_task(step: Step) -> list[int]:
    return [0, 1 + step.dice().randrange(TASKS)]


def small_layers(count: int) -> Workload:
    def build() -> nn.Module:
        layers = [nn.Linear(16, 16) for _ in range(count)]
        for layer in layers:  # Or the gradients would fade into slow subnormal numbers.
            nn.init.orthogonal_(layer.weight)
        return nn.Sequential(*layers)

    def loss(model: nn.Module, step: Step) -> Tensor:
        return model(torch.randn(step.tokens, 16, device=step.device)).square().mean()

    return Workload(f"{count:,} Linear(16, 16) layers", build, loss, "static", (0.50, None))


def _pretrained_shape(model: str, config: str, **sizes: Any) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, model)(getattr(transformers, config)(**sizes)).train()


def _image_loss(model: nn.Module, step: Step) -> Tensor:
    side, count = 64 if step.is_light else 224, step.batch_size(on_cpu=8, on_gpu=64)
    images = torch.randn(count, 3, side, side, device=step.device)
    return model(images, labels=torch.randint(1000, (count,), device=step.device)).loss


def _text_loss(model: nn.Module, step: Step) -> Tensor:
    shape = (step.batch_size(on_cpu=2, on_gpu=32), 16 if step.is_light else 128)
    tokens = torch.randint(4, 8000, shape, device=step.device)
    return model(input_ids=tokens, labels=tokens).loss


_blocks = partial(Blocks, BLOCKS)
_switch = partial(
    _pretrained_shape,
    "SwitchTransformersForConditionalGeneration",
    "SwitchTransformersConfig",
    **dict.fromkeys(["num_layers", "num_decoder_layers"], 4),
    **dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 2),
    d_model=WIDTH,
    d_ff=4 * WIDTH,
    num_heads=6,
    num_experts=16,
    vocab_size=8000,
    decoder_start_token_id=0,
)

WORKLOADS = {
    "dense": Workload(
        "Dense, 8 blocks", _blocks, _through(lambda _: range(BLOCKS)), "static", (0.35, 1.00)
    ),
    "small": small_layers(1000),
    "drop-same": Workload(
        "LayerDrop 50%, same on all ranks",
        _blocks,
        _through(partial(_layer_drop, per_rank=False)),
        "unused",
        (0.25, 0.35),
    ),
    "drop": Workload(
        "LayerDrop 50%, per rank", _blocks, _through(_layer_drop), "unused", (0.30, 0.60)
    ),
    "tasks": Workload(
        "Trunk and 12 task blocks",
        partial(Blocks, 1 + TASKS),
        _through(_trunk_and_task),
        "unused",
        (0.12, 0.18),
    ),
    "reentrant": Workload(
        "LayerDrop, reentrant checkpoints",
        _blocks,
        _through(_layer_drop, reentrant=True),
        "fails",
        (0.25, 0.40),
    ),
    "non-reentrant": Workload(
        "LayerDrop, non-reentrant checkpoints",
        _blocks,
        _through(_layer_drop, reentrant=False),
        "unused",
    ),
    "resnet": Workload(
        "ResNet-50",
        partial(_pretrained_shape, "ResNetForImageClassification", "ResNetConfig", num_labels=1000),
        _image_loss,
        "static",
        is_large=True,
    ),
    "bert": Workload(
        "BERT-base",
        partial(_pretrained_shape, "BertForMaskedLM", "BertConfig"),
        _text_loss,
        "static",
        is_large=True,
    ),
    "experts": Workload(
        "Switch Transformer, 16 experts", _switch, _text_loss, "unused", is_large=True
    ),
}
