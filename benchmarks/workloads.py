"""The models and steps that are timed. A step depends only on its number and the rank."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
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


class SyncStatistics(torch.autograd.Function):
    """Has a small all-reduce in backward, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        mean = grad.mean((0, 1))
        dist.all_reduce(mean)
        return grad - mean / dist.get_world_size()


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


class SyncedBlocks(Blocks):
    """Every rank has one collective for each block, whether or not it drops that block."""

    def forward(self, x: Tensor, path: Sequence[int], reentrant: bool | None) -> Tensor:
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = SyncStatistics.apply(block(x) if index in path else x)
        return self.head(x)


class Vectors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values = nn.ParameterList(torch.randn(64) for _ in range(2000))

    def forward(self, chosen: Sequence[int]) -> Tensor:
        return torch.stack([self.values[at] for at in chosen]).square().sum()


def _scattered_loss(model: nn.Module, step: Step) -> Tensor:
    return model(step.dice().sample(range(2000), 600))


def _cached_loss(model: nn.Module, step: Step) -> Tensor:
    """As sentence-transformers' cached losses: a hook runs a backward for each of two chunks."""
    chunks = torch.randn(2, 1, step.tokens, WIDTH, device=step.device)
    with torch.no_grad():
        embeddings = torch.stack([model(chunk, range(BLOCKS), None) for chunk in chunks])
    loss = embeddings.requires_grad_().logsumexp(0).mean()
    (gradients,) = torch.autograd.grad(loss, embeddings)

    @torch.enable_grad()
    def run_chunks(_: Tensor) -> None:
        for chunk, gradient in zip(chunks, gradients, strict=True):
            model(chunk, range(BLOCKS), None).backward(gradient)

    cached = loss.detach().requires_grad_()
    cached.register_hook(run_chunks)
    return cached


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
    count = max(2, step.batch_size(on_cpu=8, on_gpu=256))
    images = torch.randn(count, 3, 64, 64, device=step.device)
    return model(images, labels=torch.randint(1000, (count,), device=step.device)).loss


def _text_loss(sequences: int, model: nn.Module, step: Step) -> Tensor:
    """The words are drawn evenly, so they touch more rows than real text does."""
    config = getattr(model, "module", model).config
    count = step.batch_size(on_cpu=sequences, on_gpu=32)
    words = torch.randint(4, config.vocab_size, (count, 16 if step.is_light else 128))
    words = words.to(step.device)
    labels = words[:, 0] % 2 if config.model_type == "bert" else words
    return model(input_ids=words, labels=labels).loss


def _bert(words: int) -> nn.Module:
    return _pretrained_shape(
        "BertForSequenceClassification",
        "BertConfig",
        num_hidden_layers=BLOCKS,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=6,
        vocab_size=words,
    )


_gpt2 = partial(
    _pretrained_shape,
    "GPT2LMHeadModel",
    "GPT2Config",
    n_layer=BLOCKS,
    n_embd=WIDTH,
    n_head=6,
    vocab_size=16384,
)
_resnet = partial(
    _pretrained_shape,
    "ResNetForImageClassification",
    "ResNetConfig",
    layer_type="basic",
    depths=[2, 2, 2, 2],
    hidden_sizes=[64, 128, 256, 512],
    num_labels=1000,
)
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
    "synced": Workload(
        "Dense, an all-reduce after each block",
        partial(SyncedBlocks, BLOCKS),
        _through(lambda _: range(BLOCKS)),
        "static",
        (None, 1.05),
    ),
    "synced-drop": Workload(
        "LayerDrop per rank, an all-reduce after each block",
        partial(SyncedBlocks, BLOCKS),
        _through(_layer_drop),
        "fails",
        (None, 0.52),
    ),
    "cached": Workload("Cached contrastive loss, 2 chunks", _blocks, _cached_loss, "static"),
    "scattered": Workload("600 of 2,000 tiny vectors", Vectors, _scattered_loss, "unused"),
    "bert": Workload(
        "Small BERT", partial(_bert, 10240), partial(_text_loss, 8), "static", (None, 0.80)
    ),
    "bert-all-rows": Workload(
        "Small BERT, 1,024 words", partial(_bert, 1024), partial(_text_loss, 8), "static"
    ),
    "gpt2": Workload("Small GPT-2", _gpt2, partial(_text_loss, 8), "static", (None, 0.75)),
    "gpt2-short": Workload("Small GPT-2, one sequence", _gpt2, partial(_text_loss, 1), "static"),
    "resnet": Workload("ResNet-18", _resnet, _image_loss, "static"),
    "experts": Workload(
        "Switch Transformer, 16 experts", _switch, partial(_text_loss, 2), "unused", is_large=True
    ),
}
