"""The loop over a step's micro-batches. docs/steps.md is its manual."""

import json
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce._steps.early_exit import is_left_normally
from flexreduce._steps.parts import Part, parts_of
from flexreduce._torch import grad_scalers
from flexreduce.errors import PeerBackwardError, RankLostError, SyncError

Batch = TypeVar("Batch")
_HAS_MORE_GRADIENTS = "+"
# The count of reductions when a model's previous loop ended. It is kept only if that loop ran no
# backward in its first micro-batch, as under a prefetcher.
_REDUCTIONS_AT_END: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def accumulate(
    model: nn.Module | Sequence[nn.Module],
    micro_batches: Iterable[Batch],
    *,
    weight: Callable[[Batch], float | torch.Tensor] | None = None,
) -> "Accumulation[Batch]":
    """Loop over the result to run one step's micro-batches, of which a rank may have any number.

    After the loop, each gradient is the sum over all ranks' micro-batches, divided by the sum of
    their weights. The body runs a forward and a backward, and may skip them. Every rank must call
    this once for each step.

    Args:
        model: A FlexDDP or a module sharded by flexreduce, or a list of them.
        micro_batches: A finite iterable, which is read to its end at once.
        weight: Gives a micro-batch's weight, such as its number of tokens. By default, 1.

    Raises:
        SyncError: On every rank, if a weight is negative or not finite, or after the loop if there
            are gradients and the weights add up to zero.
    """
    models = [model] if isinstance(model, nn.Module) else list(model)
    return Accumulation(models, micro_batches, weight)


class Accumulation(Generic[Batch]):
    """What `accumulate` returns. `total_weight` is the sum of the weights on all ranks."""

    total_weight: float

    def __init__(
        self,
        models: Sequence[nn.Module],
        micro_batches: Iterable[Batch],
        weight: Callable[[Batch], Any] | None,
    ) -> None:
        self._models, self._parts = models, parts_of(models)
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        own_error, own_weight, complaint = None, 0.0, ""
        try:
            self._batches = list(micro_batches)
            own_weight = _add_up([weight(each) if weight else 1 for each in self._batches])
        except _BadWeightError as error:
            complaint = f"on rank {self._rank}, {error}. No micro-batch has been run"
        except Exception as error:  # The other ranks must not be left waiting.
            own_error = error
            complaint = (
                f"reading or weighing the micro-batches raised {error!r} on rank {self._rank}"
            )
        self._totals: dict[Part, float] = {}
        for part in self._parts:
            heard = sorted(
                map(json.loads, part.open(json.dumps([self._rank, own_weight, complaint])))
            )
            complaint = next((text for *_, text in heard if text), "")
            self._totals[part] = math.fsum(each for _, each, _ in heard) / part.ranks_for_each_batch
        if complaint:
            raise own_error or SyncError(complaint)
        self.total_weight = self._totals[self._parts[0]]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        if self._count_reductions() > _REDUCTIONS_AT_END.pop(self._models[0], math.inf):
            _warn(
                f"on rank {self._rank}, a backward came after the previous loop of accumulate() "
                "had ended, so it was not divided by the weights. If a prefetcher reads ahead of "
                "that loop, gradients are wrong. Write accumulate(model, prefetch(batches)), and "
                "not prefetch(accumulate(model, batches))"
            )
        has_skipped_first = False
        with ExitStack() as stack:
            for part, total in self._totals.items():
                stack.enter_context(part.dividing_by(total))
            stack.enter_context(register_optimizer_step_pre_hook(self._refuse_optimizer_step))
            try:
                for at, batch in enumerate(self._batches, start=1):
                    if at == 2:
                        has_skipped_first = not any(part.has_run_backward for part in self._parts)
                    if at == len(self._batches):
                        # Only one model may overlap, since ranks may reach the others in any order.
                        self._parts[0].before_last_micro_batch()
                    yield batch
            except GeneratorExit:
                if not sys.is_finalizing():
                    self._leave_early(has_raised=not is_left_normally(sys._getframe().f_back))
                raise
            self._finish(failure="")
        if has_skipped_first:
            _REDUCTIONS_AT_END[self._models[0]] = self._count_reductions()
        if self.total_weight and all(each.grad is None for each in self._parameters()):
            _warn(
                "no rank made a gradient in this loop of accumulate(). That is as it should be if "
                "they all skipped. But a backward after the loop is not divided by the weights"
            )

    def _count_reductions(self) -> int:
        return sum(part.reductions for part in self._parts)

    def _parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for model in self._models for parameter in model.parameters())

    def _refuse_optimizer_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if any(id(each) in stepped for each in self._parameters()):
            raise SyncError(
                f"rank {self._rank} is stepping an optimizer before the loop of accumulate() has "
                "ended. Step after it. If you leave it early, keep its iterator in no variable"
            )

    def _leave_early(self, has_raised: bool) -> None:
        """Python discards an exception from here, so a failed step must leave no gradient."""
        failure = (
            f"rank {self._rank} left the loop of accumulate() by an exception, or dropped its "
            "iterator, so this step's gradients are incomplete. Call zero_grad() on every rank, "
            "then repeat or skip the step"
        )
        try:
            self._finish(failure if has_raised else "")
        except SyncError as error:
            for model in self._models:
                model.zero_grad()
            _warn(f"the gradients have been cleared, because {error}")

    def _finish(self, failure: str) -> None:
        has_run_backward = any(part.has_run_backward for part in self._parts)
        for model in self._models:
            grad_scalers.note_end_of_loop(model, has_run_backward)
        errors: list[SyncError] = []

        def attempt(step: Callable[..., None], *arguments: Any) -> None:
            """The ranks are still in step after these errors, and other models need them."""
            try:
                step(*arguments)
            except RankLostError:
                raise
            except SyncError as error:
                errors.append(error)

        for part in self._parts:
            attempt(part.finish, failure)
        for part, total in self._totals.items():
            # A rank that caught its last backward's error must end the step like the others.
            attempt(self._agree_on_ending, part, total, failure or next(map(str, errors), ""))
        if errors:
            raise errors[0]

    @staticmethod
    def _agree_on_ending(part: Part, total: float, failure: str) -> None:
        """A rank may have raised, or run one more backward, after the gradients were averaged."""
        heard = part.exchange(
            failure or (_HAS_MORE_GRADIENTS if part.has_undivided_gradients else "")
        )
        if failures := [line for line in heard if line not in ("", _HAS_MORE_GRADIENTS)]:
            raise PeerBackwardError(failures[0])
        if _HAS_MORE_GRADIENTS in heard and not total:
            raise SyncError(
                "the weights of all ranks' micro-batches add up to zero, so the gradients cannot "
                "be divided by that. Call zero_grad(), and skip the backward if total_weight is 0"
            )
        if _HAS_MORE_GRADIENTS in heard:
            part.add_remaining_gradients()


def _warn(message: str) -> None:
    warnings.warn(f"flexreduce: {message}", RuntimeWarning, stacklevel=3)


class _BadWeightError(Exception):
    pass


def _add_up(weights: Sequence[Any]) -> float:
    values = []
    for at, weight in enumerate(weights):
        is_tensor = isinstance(weight, torch.Tensor)
        if not (weight.numel() == 1 if is_tensor else hasattr(weight, "__float__")):
            raise _BadWeightError(
                f"the weight of micro-batch {at} is {weight!r}, and must be a number or a tensor "
                "of one element"
            )
        value = float(weight.detach() if is_tensor else weight)
        if not 0 <= value < math.inf:
            raise _BadWeightError(
                f"the weight of micro-batch {at} is {value}, and must be finite and not negative"
            )
        values.append(value)
    return math.fsum(values)
