"""Finds the wrappers and sharded models that take part in a step."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flexreduce._steps.replicated import ReplicatedPart
from flexreduce.ddp import FlexDDP


class Part(Protocol):
    """One FlexDDP, or the sharded models of one set of ranks. The methods come in this order."""

    @property
    def ranks_for_each_batch(self) -> int:
        """More than 1 if its exchanges include tensor-parallel ranks."""

    @property
    def reductions(self) -> int:
        """A count that grows whenever it averages gradients, inside a loop or outside."""

    def open(self, line: str) -> Sequence[str]:
        """Meets the other ranks before the step, and then does what `exchange` does."""

    def dividing_by(self, total_weight: float) -> AbstractContextManager[None]: ...

    def before_last_micro_batch(self) -> None: ...

    @property
    def has_run_backward(self) -> bool:
        """Whether this rank has run one through it in the loop. A constant loss does not count."""

    def finish(self, failure: str) -> None:
        """Completes the gradients. `failure` is empty unless this rank has failed."""

    @property
    def has_undivided_gradients(self) -> bool:
        """Whether `finish` has left some of the loop's gradients without the total weight."""

    def exchange(self, line: str) -> Sequence[str]:
        """The distinct lines of all ranks."""

    def add_remaining_gradients(self) -> None: ...


class _PlainPart:
    """A model with no wrapper, so that one script also runs in a single process."""

    ranks_for_each_batch, reductions = 1, 0

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def exchange(self, line: str) -> Sequence[str]:
        return [line]

    open = exchange

    @contextmanager
    def dividing_by(self, total_weight: float) -> Iterator[None]:
        self._total, self.has_undivided_gradients = total_weight, False
        self._scale(total_weight or 1)
        yield

    @property
    def has_run_backward(self) -> bool:
        return any(each.grad is not None for each in self._model.parameters())

    def finish(self, failure: str) -> None:
        gradients = (each.grad for each in self._model.parameters() if each.grad is not None)
        self.has_undivided_gradients = bool(self._total) or any(each.any() for each in gradients)

    def add_remaining_gradients(self) -> None:
        self._scale(1 / self._total)

    def before_last_micro_batch(self) -> None:
        pass

    @torch.no_grad()
    def _scale(self, factor: float) -> None:
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad * factor


def _distributed_modules(module: nn.Module) -> Iterator[Any]:
    """A framework or `torch.compile` may have put another module around them."""
    if "_flex_wrapper" in vars(module):  # torch's `replicate` under our patch.
        yield module._flex_wrapper()  # type: ignore[operator]
    elif isinstance(module, DistributedDataParallel) or hasattr(type(module), "_get_fsdp_state"):
        yield module
    else:
        for child in module.children():
            yield from _distributed_modules(child)


def parts_of(models: Sequence[nn.Module]) -> list[Part]:
    """In an order that all ranks share. See [Note: Sharded models go first]."""
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise TypeError("accumulate() takes a model, or a list of them, and then the micro-batches")
    wrappers, sharded, plain = set(), [], []
    for model in models:
        found = list(_distributed_modules(model))
        if not found and not (dist.is_initialized() and dist.get_world_size() > 1):
            plain.append(model)
            continue
        for module in found or [model]:
            state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
            if isinstance(module, FlexDDP):
                wrappers.add(module)
            elif hasattr(state, "owner"):
                sharded.append(state.owner)  # type: ignore[union-attr]
            else:
                raise TypeError(
                    f"accumulate() on rank {dist.get_rank()} got a {type(module).__name__} that "
                    "flexreduce does not average. Pass the FlexDDP and not its module, or a module "
                    "that flexreduce.fully_shard has sharded"
                )
    parts: list[Part] = []
    if sharded:
        from flexreduce._steps.sharded import sharded_parts  # It needs torch 2.13.

        parts += sharded_parts(sharded)
    parts += map(
        ReplicatedPart, sorted(wrappers, key=lambda each: each.reducer.core.creation_order)
    )
    return [*parts, *([_PlainPart(nn.ModuleList(plain))] if plain else [])]
