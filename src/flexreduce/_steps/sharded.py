"""The sharded models' part in a step. Every backward reduces, so gradients stay sharded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from flexreduce._steps.replicated import ACCUMULATE_CALL
from flexreduce.errors import PeerBackwardError, SyncError
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._model import Model
from flexreduce.sharded._module import ShardedModule


class ShardedPart:
    def __init__(self, modules: Sequence[ShardedModule]) -> None:
        """It gets one module of each model."""
        self._modules, self._models = modules, modules[0].models
        self._units = [unit for each in modules for unit in each.model.units]
        # A unit on a larger mesh than a tensor-parallel one has several ranks for each micro-batch.
        telling = [unit for unit in self._units if unit.is_tensor_parallel] or self._units
        self._data_parallel_size = max((unit.data_parallel_size for unit in telling), default=1)
        self.ranks_for_each_batch = len(self._models.channel.ranks) // self._data_parallel_size
        self.has_undivided_gradients = False
        # A unit that a forward leaves gathered has room to stay so until the next micro-batch.
        self._staying_gathered = ExitStack()

    def open(self, line: str) -> Sequence[str]:
        if any(each.model.is_accumulating for each in self._modules):
            raise SyncError(
                f"accumulate() was called inside its own loop on rank {dist.get_rank()}. Use one "
                "loop for each step"
            )
        return self.exchange(line)

    def exchange(self, line: str) -> Sequence[str]:
        return self._models.exchange_between_passes(line, ACCUMULATE_CALL)

    @contextmanager
    def dividing_by(self, total_weight: float) -> Iterator[None]:
        self._total_weight = total_weight
        self._reduces_before = self._models.negotiator.runner.reduces_run
        self._models.has_run_backward = False
        with ExitStack() as stack:
            for unit in self._units:
                is_expert = unit.gradient_divide_factor is not None
                ranks = max(self._data_parallel_size, 0 if is_expert else unit.data_parallel_size)
                divisor = (total_weight or 1) * (ranks / self._data_parallel_size)
                stack.enter_context(unit.dividing_by(divisor, ranks))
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
        for unit in self._units:  # The loop's body may have turned these off.
            unit.reduce_grads = unit.all_reduce_grads = True
        errors = []
        while True:
            backward = self._modules[0].begin_stand_in(each.model for each in self._modules)
            try:
                backward.close(has_failed=False, has_run_out=True)
            except PeerBackwardError as error:
                errors.append(error)
            if backward.have_all_run_out:
                break
        has_reduced = self._models.negotiator.runner.reduces_run > self._reduces_before
        self.has_undivided_gradients = has_reduced and not self._total_weight
        if errors:
            raise errors[0]

    def add_remaining_gradients(self) -> None:
        raise AssertionError("every reduce divides, unless the total weight is zero")


def sharded_parts(modules: Sequence[ShardedModule]) -> list[ShardedPart]:
    by_ranks: dict[MeshModels, dict[Model, ShardedModule]] = {}
    for module in (below for each in modules for below in each.connect_all_below()):
        by_ranks.setdefault(module.models, {}).setdefault(module.model, module)
    return [ShardedPart([*each.values()]) for each in by_ranks.values()]
