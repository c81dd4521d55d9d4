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

_HAS_UNREDUCED_GRADIENTS = "unreduced"


def _has_factor_of_experts(unit: Unit) -> bool:
    """Experts see the tokens of more ranks than hold them, and are divided by that number."""
    return (unit.gradient_divide_factor or 0) > unit.data_parallel_size


def _count_data_parallel_ranks(units: Sequence[Unit]) -> int:
    """Tensor-parallel DTensors and those of experts both have a smaller mesh than all ranks.

    Only the first kind shares its units with whole parameters, such as a norm's weight.
    """
    candidates = [unit for unit in units if unit.has_dtensors and not _has_factor_of_experts(unit)]
    tensor_parallel = [unit for unit in candidates if unit.has_whole_parameter]
    size = max((unit.data_parallel_size for unit in tensor_parallel or units), default=1)
    if doubtful := [unit for unit in candidates if unit.data_parallel_size < size]:
        warnings.warn(
            f"flexreduce: accumulate() assumes that {doubtful[0].name} holds experts, since other "
            "parameters are sharded over more ranks. If it is tensor-parallel, its gradients are "
            "too small: shard all modules over the data-parallel mesh. Otherwise call "
            f"set_gradient_divide_factor({size}) on it, which ends this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
    return size


class ShardedPart:
    def __init__(self, modules: Sequence[ShardedModule]) -> None:
        """`modules` has one module of each model."""
        self._modules, self._models = modules, modules[0].models
        self._units = [unit for each in modules for unit in each.model.units]
        self._ranks = len(self._models.channel.ranks)
        self._data_parallel_size = _count_data_parallel_ranks(self._units)
        self.ranks_for_each_batch = self._ranks // self._data_parallel_size
        self.has_undivided_gradients = False
        # A unit that a forward leaves gathered has room to stay so until the next micro-batch.
        self._staying_gathered = ExitStack()

    def open(self, line: str) -> Sequence[str]:
        if any(each.model.is_accumulating for each in self._modules):
            raise SyncError(
                f"accumulate() was called inside its own loop on rank {dist.get_rank()}. Use one "
                "loop for each step"
            )
        # Gradients that are left from a backward with sync off are reduced first, as usual.
        has_any = any(unit.has_unreduced_gradients for unit in self._units)
        heard = self.exchange(f"{line}\n{_HAS_UNREDUCED_GRADIENTS}" if has_any else line)
        if _HAS_UNREDUCED_GRADIENTS in heard:
            with self._with_sync_on():
                self._begin_stand_in().close(has_failed=False)
        return [each for each in heard if each != _HAS_UNREDUCED_GRADIENTS]

    def _with_sync_on(self) -> ExitStack:
        stack = ExitStack()
        for unit in self._units:
            stack.enter_context(unit.with_sync_on())
        return stack

    def _begin_stand_in(self) -> BackwardPass:
        return self._modules[0].begin_stand_in(each.model for each in self._modules)

    @property
    def reductions(self) -> int:
        return sum(unit.reduces_run for unit in self._units)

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
        units = (unit for model in own for unit in model.units)
        if is_on_some_ranks and any(map(_has_factor_of_experts, units)):
            name = type(next(iter(own)).root.modules[0]).__name__
            raise ValueError(
                f"on rank {dist.get_rank()}, a {name} holds experts but has no sharded parent, so "
                "accumulate() would divide them by only some ranks' weights. Shard a parent over "
                "all ranks, after the experts and before the first forward"
            )
    return [ShardedPart([*each.values()]) for each in by_ranks.values()]
