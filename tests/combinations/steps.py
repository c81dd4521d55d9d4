"""What the scenarios in this folder share.

A *step* is ``step(model, index)``: the forwards and backwards of rank ``index``. It runs once on
the wrapper, and then for each rank on a bare copy, which gives the expected mean.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP, PeerBackwardError
from support.oracle import assert_gradients, gradients_of, mean_of
from support.ranks import run_ranks

WIDTH = 8
LAYERS = (0, 1, 2, 3, 4, 5)
PATIENCE = 150  # Steps within which a wrapper must have noticed a lasting change.

Step = Callable[[Any, int], None]
Stage = Callable[[Tensor], Tensor]
TIMEOUT = 20  # Of the process group.


@dataclass(frozen=True)
class Rank:
    index: int
    world: int

    def wrap(self, module: nn.Module, **options: Any) -> Any:
        return FlexDDP(module, **{"bucket_cap_mb": 0.001, **options})


def run_scenario(body: Callable[[Rank], Any], world: int = 2, **how: Any) -> list[Any]:
    def in_rank(index: int, world: int) -> Any:
        torch.set_default_dtype(torch.float64)
        return body(Rank(index, world))

    return run_ranks(in_rank, world, **{"timeout": TIMEOUT, "deadline": 60, **how})


def scenario(**how: Any) -> Callable:
    """Makes a test that runs the function in every rank, once on each transport."""

    def make_test(body: Callable[[Rank], Any]) -> Callable:
        def test(transport: str) -> None:
            run_scenario(body, **how)

        test.__doc__ = body.__doc__
        return test

    return make_test


def require_mean(module: nn.Module, replicas: list[nn.Module], divisor: int | None) -> None:
    assert_gradients(module, mean_of([gradients_of(each) for each in replicas], divisor))


class Stack(nn.Module):
    """Follows a path, in which a number is one of its layers and anything else is called."""

    def __init__(self, buffers: bool = False) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if buffers else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in LAYERS)

    def forward(self, x: Tensor, path: Iterable[int | Stage] = LAYERS) -> Tensor:
        x = self.norm(x)
        for stage in path:
            x = self.layers[stage](x).tanh() if isinstance(stage, int) else stage(x)
        return x


def batch(index: int, number: int = 0) -> Tensor:
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1000 * index + number))


def plain(model: Any, index: int) -> None:
    model(batch(index)).square().sum().backward()


def is_wrapper(model: nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel)


def no_sync(model: Any) -> Any:
    return model.no_sync() if is_wrapper(model) else nullcontext()


def bare(model: Any) -> nn.Module:
    """The module inside a wrapper, or inside each wrapper of a Sequential."""
    if not any(map(is_wrapper, model.modules())):
        return model
    return model.module if is_wrapper(model) else nn.Sequential(*map(bare, model))


def require_exact(model: Any, step: Step, ranks: Iterable[int], divisor: int | None = None) -> None:
    replicas = {index: copy.deepcopy(bare(model)) for index in ranks}
    for index, replica in replicas.items():
        step(replica, index)
    require_mean(bare(model), list(replicas.values()), divisor)


def train(
    rank: Rank, model: Any, step: Step = plain, ranks: Iterable[int] = (), divisor: int = 0
) -> None:
    """One checked step. `ranks` are those that contribute to it, if not all do."""
    model.zero_grad()
    step(model, rank.index)
    require_exact(model, step, ranks or range(rank.world), divisor or rank.world)


def train_or_skip(rank: Rank, model: Any, skipper: int) -> None:
    """A plain step, in which one rank calls `sync_gradients()` instead."""
    model.zero_grad()
    if rank.index == skipper:
        for wrapper in filter(is_wrapper, model.modules()):
            wrapper.sync_gradients()
    else:
        plain(model, rank.index)
    require_exact(model, plain, set(range(rank.world)) - {skipper}, rank.world)


def uneven(rank: Rank, counts: list[int]) -> Iterator[list[int]]:
    """For each of this rank's batches, the ranks that still have one."""
    for number in range(counts[rank.index]):
        yield [index for index, count in enumerate(counts) if count > number]


def gathered(value: Any, group: Any = None) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def inserted(stage: Stage, position: int) -> tuple[int | Stage, ...]:
    """The path through all layers, with one more stage."""
    return (*LAYERS[:position], stage, *LAYERS[position:])


def in_backward(action: Callable[[Tensor], Tensor | None]) -> Stage:
    """A stage that does nothing but put a hook on its output."""

    def stage(x: Tensor) -> Tensor:
        x = x.clone()
        x.register_hook(action)
        return x

    return stage


def run_out_of_memory(_: Tensor) -> None:
    raise torch.OutOfMemoryError("pretend that memory ran out")


OUT_OF_MEMORY = in_backward(run_out_of_memory)


def fail(rank: Rank, model: Any, culprit: int, failing: Step) -> None:
    """A step in which the culprit must get its own error, and the others PeerBackwardError."""
    model.zero_grad()
    step, error = plain, PeerBackwardError
    if rank.index == culprit:
        step, error = failing, torch.OutOfMemoryError
    with suppress(error):
        step(model, rank.index)
        pytest.fail(f"backward did not raise {error.__name__}")


def fails_halfway(model: Any, index: int) -> None:
    model(batch(index), inserted(OUT_OF_MEMORY, 3)).sum().backward()


def two_wrappers(rank: Rank, backwards: bool = False, **options: Any) -> nn.Sequential:
    """Two wrappers in a chain. With `backwards`, the one that runs last was built first."""
    wrappers = [rank.wrap(Stack(**options)) for _ in range(2)]
    return nn.Sequential(*(wrappers[::-1] if backwards else wrappers))
