"""The part that the sharded models have in one backward, which its graph decides.

The C++ coordinator owns the backward. It makes one of these for each outermost call of the engine,
shows it the graph of that call and of any inner one, and closes it before any FlexDDP's round.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from flexreduce._build import load
from flexreduce._ranks.peers import global_ranks
from flexreduce.errors import SyncError
from flexreduce.sharded._backward_pass import BackwardPass
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._model import Progress
from flexreduce.sharded._module import MODULES_BY_NUMBER, RUNNING, Job, ShardedModule
from flexreduce.sharded._requests import Phase
from flexreduce.sharded._shard_gradients import hook_gradients_of_shards

if TYPE_CHECKING:
    from flexreduce._C import ModuleCall


def _modules_running_in(call: "ModuleCall | None") -> Iterator[ShardedModule]:
    """From the innermost on. A module whose forward is still running here needs no gathering."""
    while call is not None:
        module = MODULES_BY_NUMBER.get(call.module)
        if module and RUNNING.calls.get(module) is not call:
            yield module
        call = call.caller


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(modules: Sequence[ShardedModule], *unused: Any) -> None:
    for module in reversed(modules):
        module.state.enter_backward()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _set_running_call(call: "ModuleCall | None", *unused: Any) -> None:
    load().set_running_call(call)


class ShardedBackward:
    def __init__(self) -> None:
        self.thread = threading.get_ident()  # The caller's. Hooks may run on others.
        self.is_closed = False
        self._trains: bool | None = None  # False for `autograd.grad`. The outermost call sets it.
        self._working_at_start: list[MeshModels] = []
        self._passes: dict[MeshModels, BackwardPass] = {}
        self._reached: set[ShardedModule] = set()
        self._stands_in_for: list[MeshModels] = []
        self._hooks: list[RemovableHandle] = []

    @property
    def phase_outside_pass(self) -> Phase:
        if self.is_closed:
            return Phase.OUTSIDE
        return Phase.CONSTANT_BACKWARD if self._trains else Phase.LOCAL_BACKWARD

    def concerned_models(self) -> list[MeshModels]:
        """A backward on another thread concerns a model only if it reaches that."""
        on_all_meshes = Job.working_models()
        return [m for m in on_all_meshes if m.training_thread == self.thread or m in self._passes]

    def begin_call(
        self,
        tensors: tuple[Any, ...],
        grad_tensors: Any,
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Any] = (),
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        **of_newer_torch: Any,
    ) -> None:
        """It takes the arguments of the engine's `run_backward`."""
        is_outermost = self._trains is None
        on_all_meshes = Job.working_models()
        if is_outermost:
            self._working_at_start = on_all_meshes
            is_for_data = bool(inputs) and all(type(each) is Tensor for each in inputs)
            self._trains = accumulate_grad and not is_for_data
        if not on_all_meshes:
            return
        entries, leaves = load().calls_in_graph(tuple(tensors), create_graph)
        entered: dict[ShardedModule, None] = {}
        for node, call in entries:
            modules = list(_modules_running_in(call))
            entered.update(dict.fromkeys(reversed(modules)))
            self._hooks.append(node.register_prehook(functools.partial(_enter, modules)))
            if create_graph:  # The nodes that this one makes use the same weights.
                self._hooks.append(
                    node.register_prehook(functools.partial(_set_running_call, call))
                )
                self._hooks.append(node.register_hook(functools.partial(_set_running_call, None)))
        for module in entered if self._trains else ():
            module.models.has_run_backward = True
        if distributed := {leaf for leaf in leaves if isinstance(leaf, DTensor)}:
            self._hooks += hook_gradients_of_shards(on_all_meshes, tensors, distributed)
        if is_outermost and self._trains:
            # The peers have to hear of this backward even if it raises on its way to a model.
            for module in entered:
                self.reach(module)
            self._consider_unreached_models(leaves)

    def _consider_unreached_models(self, leaves: Sequence[Tensor]) -> None:
        for models in self.concerned_models():
            models.timer.enter(load().StepPhase.BACKWARD)
            if models.negotiator.phase is not Phase.OUTSIDE:
                continue
            parameters: set[Tensor] = {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
            for model in models.by_key.values():
                if model.progress is Progress.IDLE or not model.reduces_gradients:
                    continue
                if model.has_any_of(parameters):  # A weight was used outside its module.
                    self.reach(ShardedModule.of(model.root))
                elif not parameters:  # The loss may be a constant of some other kind.
                    self._stands_in_for.append(models)

    def stand_in_for_awaited_backwards(self) -> None:
        """The loss is a fresh zero, so gradients that wait for this backward are reduced in it."""
        for models in self.concerned_models():
            if models.negotiator.phase is Phase.FORWARD:
                continue
            for model in models.by_key.values():
                if model.awaits_backward:
                    self.reach(ShardedModule.of(model.root))

    def reach(self, module: ShardedModule) -> None:
        if module in self._reached:
            return
        self._reached.add(module)
        model, phase = module.model, module.models.negotiator.phase
        own_pass = self._passes.setdefault(module.models, BackwardPass(module.models))
        own_pass.reached[model.key] = model
        if phase is Phase.BACKWARD or (phase is Phase.FORWARD and not self._trains):
            return  # In the second case the model calls `autograd.grad` in its forward.
        has_sync_on = self._trains and any(unit.reduce_grads for unit in module.units_below)
        reduces = has_sync_on and model.reduces_gradients
        own_pass.advance(Phase.BACKWARD if reduces else Phase.LOCAL_BACKWARD, model.key)

    def agree_to_overlap(self, group: dist.ProcessGroup) -> bool:
        """See [Note: Sharded models go first] in csrc/coordinator/sharded.h."""
        may_overlap = True
        for models in self.concerned_models():
            is_hidden = any(model.is_hidden_from_graph for model in models.by_key.values())
            has_pass = models.negotiator.phase is not Phase.OUTSIDE
            if has_pass or is_hidden or not models.agree_to_overlap(group):
                may_overlap = False
                self._stands_in_for.append(models)  # Peers may have reached a model here.
        return may_overlap

    def close(self, has_failed: bool) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        for hook in self._hooks:
            hook.remove()
        errors = []
        for models in self.concerned_models():
            own_pass = self._passes.get(models)
            if models in self._stands_in_for and models.negotiator.phase is Phase.OUTSIDE:
                own_pass = self._passes[models] = BackwardPass(models)
                own_pass.advance(Phase.CONSTANT_BACKWARD)
            try:
                if own_pass:
                    with torch.profiler.record_function("flexreduce::close"):
                        own_pass.close(has_failed)
            except SyncError as error:  # The ranks of other models must not be left waiting.
                errors.append(error)
            if self._trains:
                models.timer.enter(load().StepPhase.BEFORE_FORWARD)
        # A collective's handle has a copy of the thread's state, and so keeps this object alive.
        # That must not keep a model which the script has deleted.
        self._reached.clear()
        for each in self._passes.values():
            each.reached.clear()
        if errors:
            raise errors[0]

    def has_raised_on_all_of(self, group: dist.ProcessGroup) -> bool:
        ranks = frozenset(global_ranks(group))
        failed = (models for models, own_pass in self._passes.items() if own_pass.failures)
        # Before a round of all the mesh's ranks they meet on its channel, and raise there.
        broken = (each.channel for each in self._working_at_start if each.channel.breakdown)
        return any(models.channel.ranks >= ranks for models in failed) or any(
            channel.ranks == ranks for channel in broken
        )
