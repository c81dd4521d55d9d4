"""The sharded models' part in a step. Every backward reduces, so gradients stay sharded."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from flexreduce._steps.replicated import ACCUMULATE_CALL
from flexreduce._torch.fsdp_unit import Unit
from flexreduce.errors import PeerBackwardError, SyncError
from flexreduce.sharded._backward_pass import BackwardPass
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._model import Model
from flexreduce.sharded._module import ShardedModule

_HAS_WAITING_GRADIENTS = "waiting"


def _looks_like_experts(unit: Unit) -> bool:
    return (unit.gradient_divide_factor or 0) > unit.data_parallel_size


def _count_data_parallel_ranks(models: Sequence[Model]) -> int:
    """The root of a tensor-parallel model is on a smaller mesh than all ranks. Experts are too."""
    sizes = []
    for model in models:
        units = [unit for unit in model.units if unit.is_root] or model.units
        if units and not all(map(_looks_like_experts, units)):
            sizes.append(max(unit.data_parallel_size for unit in units))
    widest = max((unit.data_parallel_size for each in models for unit in each.units), default=1)
    return min(sizes, default=widest)


def _warn_of_doubtful_experts(units: Sequence[Unit], data_parallel_size: int) -> None:
    smaller = (unit for unit in units if unit.data_parallel_size < data_parallel_size)
    for unit in (each for each in smaller if each.gradient_divide_factor is None):
        if any(param.is_dtensor for param in unit.fsdp_params):
            return warnings.warn(
                f"flexreduce: accumulate() takes the DTensors of {unit.name} for experts, since "
                "the root is sharded over more ranks. If they are tensor-parallel, their gradients "
                "are too small: shard the root over the data-parallel mesh. Otherwise call "
                "set_gradient_divide_factor on them, which ends this warning.",
                RuntimeWarning,
                stacklevel=2,
            )


class ShardedPart:
    def __init__(self, modules: Sequence[ShardedModule]) -> None:
        """`modules` has one module of each model."""
        self._modules, self._models = modules, modules[0].models
        self._units = [unit for each in modules for unit in each.model.units]
        self._ranks = len(self._models.channel.ranks)
        self._data_parallel_size = _count_data_parallel_ranks([each.model for each in modules])
        self.ranks_for_each_batch = self._ranks // self._data_parallel_size
        _warn_of_doubtful_experts(self._units, self._data_parallel_size)
        self.has_undivided_gradients = False
        # A unit that a forward leaves gathered has room to stay so until the next micro-batch.
        self._staying_gathered = ExitStack()

    def open(self, line: str) -> Sequence[str]:
        if any(each.model.is_accumulating for each in self._modules):
            raise SyncError(
                f"accumulate() was called inside its own loop on rank {dist.get_rank()}. Use one "
                "loop for each step"
            )
        is_waiting = any(unit.has_waiting_gradients for unit in self._units)
        heard = self.exchange(f"{line}\n{_HAS_WAITING_GRADIENTS}" if is_waiting else line)
        if _HAS_WAITING_GRADIENTS in heard:  # Those are not to be divided by this loop's weight.
            with self._with_sync_on():
                self._begin_stand_in().close(has_failed=False)
        return [each for each in heard if each != _HAS_WAITING_GRADIENTS]

    def _with_sync_on(self) -> ExitStack:
        stack = ExitStack()
        for unit in self._units:
            stack.enter_context(unit.with_sync_on())
        return stack

    def _begin_stand_in(self) -> BackwardPass:
        return self._modules[0].begin_stand_in(each.model for each in self._modules)

    @property
    def reductions(self) -> int:
        return self._models.negotiator.runner.reduces_run

    def exchange(self, line: str) -> Sequence[str]:
        return self._models.exchange_between_passes(line, ACCUMULATE_CALL)

    @contextmanager
    def dividing_by(self, total_weight: float) -> Iterator[None]:
        self._total_weight = total_weight
        self._reduces_before = self.reductions
        self._models.has_run_backward = False
        with self._with_sync_on() as stack:
            for unit in self._units:
                # A unit on all ranks gets each micro-batch from every tensor-parallel rank.
                copies = self.ranks_for_each_batch if unit.data_parallel_size == self._ranks else 1
                ranks = self._data_parallel_size * copies
                stack.enter_context(unit.dividing_by((total_weight or 1) * copies, ranks))
            stack.enter_context(self._staying_gathered)
            for unit in self._units:
                if unit.stays_gathered_after_forward and not unit.is_root:
                    self._staying_gathered.enter_context(unit.staying_gathered_after_backward())
            for module in self._modules:
                module.model.is_accumulating = True
                stack.callback(setattr, module.model, "is_accumulating", False)
            yield

    def before_last_micro_batch(self) -> None:
        self._staying_gathered.close()

    @property
    def has_run_backward(self) -> bool:
        return self._models.has_run_backward

    def finish(self, failure: str) -> None:
        """Stands in for the peers' remaining backwards, until they too have run out."""
        self._staying_gathered.close()
        errors = []
        while True:
            backward = self._begin_stand_in()
            try:
                with self._with_sync_on():  # The loop's body may have turned it off.
                    backward.close(has_failed=False, has_run_out=True)
            except PeerBackwardError as error:
                errors.append(error)
            if backward.have_all_run_out:
                break
        has_reduced = self.reductions > self._reduces_before
        self.has_undivided_gradients = has_reduced and not self._total_weight
        if errors:
            raise errors[0]

    def add_remaining_gradients(self) -> None:
        raise AssertionError("every reduce divides, unless the total weight is zero")


def sharded_parts(modules: Sequence[ShardedModule]) -> list[ShardedPart]:
    by_ranks: dict[MeshModels, dict[Model, ShardedModule]] = {}
    for module in (below for each in modules for below in each.connect_all_below()):
        by_ranks.setdefault(module.models, {}).setdefault(module.model, module)
    for models, own in by_ranks.items():
        is_on_some_ranks = any(models.channel.ranks < each.channel.ranks for each in by_ranks)
        if is_on_some_ranks and any(_looks_like_experts(u) for model in own for u in model.units):
            name = type(next(iter(own)).root.modules[0]).__name__
            raise ValueError(
                f"accumulate() on rank {dist.get_rank()} got experts, a {name}, that are a model "
                "of their own, so it would divide them by only their own ranks' weights. Shard a "
                "module above them on all ranks, after them and before the first forward"
            )
    return [ShardedPart([*each.values()]) for each in by_ranks.values()]
