"""Full-size language models for `benchmarks.step_time`. Attention's scores are left out."""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


class Drop(Enum):
    """Which half of the layers a step leaves out."""

    NONE = auto()
    SAME_ON_ALL_RANKS = auto()
    BY_RANK = auto()


@dataclass(frozen=True)
class Workload:
    width: int = 2048  # These are the sizes of Llama 3.2 1B.
    hidden: int = 8192
    depth: int = 16
    vocabulary: int = 128256
    tokens: int = 4096  # For each rank and micro-batch.
    drop: Drop = Drop.NONE
    tasks: int = 0  # Heads of two layers each, of which a rank runs one.
    micro_batches: int = 1
    # These are for benchmarks/mesh_workloads.py.
    tensor_parallel: int = 1  # The ranks over which each layer is split.
    expert_parallel: int = 1  # The same for each layer's experts.
    experts: int = 0  # In each layer. A token goes to two.
    idle_experts: bool = False  # Each step, half of them get no token on any rank.
    stacks_experts: bool = False  # In one tensor, as Transformers 5 does.

    @property
    def has_unused_parameters(self) -> bool:
        return (
            self.drop is not Drop.NONE
            or self.tasks > 0
            or (self.idle_experts and not self.stacks_experts)
        )

    def words(self, rank: int, step: int) -> Tensor:
        """Each rank draws its own, by Zipf's law."""
        chances = 1 / torch.arange(1, self.vocabulary + 1)
        dice = torch.Generator().manual_seed(1000 * step + rank)
        return torch.multinomial(chances, self.tokens, replacement=True, generator=dice)

    def layers_and_task(self, rank: int, step: int) -> tuple[list[int], int]:
        dice = random.Random(1000 * step + (0 if self.drop is Drop.SAME_ON_ALL_RANKS else rank))
        layers = list(range(self.depth))
        if self.drop is not Drop.NONE:
            layers = sorted(dice.sample(layers, self.depth // 2))
        return layers, dice.randrange(self.tasks or 1)


_EXPERTS = Workload(hidden=4096, depth=8, vocabulary=32000, experts=16, expert_parallel=4)
WORKLOADS = {
    "dense": Workload(),
    "small": Workload(width=768, hidden=2048, depth=12, vocabulary=30522, tokens=8192),
    "accumulated": Workload(tokens=1024, micro_batches=4),
    "layerdrop": Workload(drop=Drop.SAME_ON_ALL_RANKS),
    "layerdrop-by-rank": Workload(drop=Drop.BY_RANK),
    "tasks": Workload(width=1024, hidden=4096, depth=12, vocabulary=32000, tasks=16),
    "wide": Workload(width=4096, hidden=14336, depth=8, vocabulary=32000, tokens=2048),
    "experts": _EXPERTS,
    "experts-half-idle": replace(_EXPERTS, idle_experts=True),
    "stacked-half-idle": replace(_EXPERTS, idle_experts=True, stacks_experts=True),
    "tensor-parallel": Workload(tensor_parallel=2),
}


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, width // 4), linear(width, width // 4)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        x = x + self.out(self.query(h) * (self.key(h) * self.value(h)).repeat(1, 4))
        return x + self.feed_forward(self.norms[1](x))

    def feed_forward(self, h: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    """Its embedding table is tied to its output layer."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        block = partial(Block, work.width, work.hidden)
        self.table = nn.Embedding(work.vocabulary, work.width)
        self.layers = nn.ModuleList(block() for _ in range(work.depth))
        self.heads = nn.ModuleList(nn.Sequential(block(), block()) for _ in range(work.tasks))

    def forward(self, words: Tensor, layers: list[int], task: int) -> Tensor:
        x = self.table(words)
        for index in layers:
            x = self.layers[index](x)
        if self.heads:
            x = self.heads[task](x)
        return functional.cross_entropy(functional.linear(x, self.table.weight), words)
