"""Follows the calls of one sharded module, and passes on what its units ask for."""

import functools
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from flexreduce import _clipping
from flexreduce._build import load
from flexreduce._torch.fsdp_state import ModuleState
from flexreduce._torch.fsdp_unit import GatherOptions, Unit
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import SyncError
from flexreduce.sharded import _matching
from flexreduce.sharded._backward_pass import BackwardPass
from flexreduce.sharded._channel import MeshChannel, ranks_of
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._model import Model
from flexreduce.sharded._requests import Phase

if TYPE_CHECKING:
    from flexreduce._C import ModuleCall


class RunningBackward(Protocol):
    def reach(self, module: "ShardedModule") -> None: ...


def running_backward() -> RunningBackward | None:
    """The one that this thread is working for, which the C++ coordinator knows."""
    backward = load().current_sharded_backward()
    return None if backward is None or backward.is_closed else cast(RunningBackward, backward)


class Job:
    """What has been sharded since `init_process_group`."""

    _current: ClassVar["Job | None"] = None
    _of_parent_process: ClassVar[list["Job | None"]] = []

    def __init__(self) -> None:
        self._default_group = dist.group.WORLD
        self._calls_by_ranks: Counter[frozenset[int]] = Counter()
        self._modules: weakref.WeakValueDictionary[tuple[str, frozenset[int]], ShardedModule]
        self._modules = weakref.WeakValueDictionary()
        self._by_ranks: dict[frozenset[int], MeshModels] = {}

    @classmethod
    def current(cls) -> "Job":
        if cls._current is None or cls._current._default_group is not dist.group.WORLD:
            cls._current = Job()
        return cls._current

    @classmethod
    def leave_to_parent(cls) -> None:
        """For a forked process, as of a data loader. Freeing the job would touch its sockets."""
        cls._of_parent_process.append(cls._current)
        cls._current = None

    @classmethod
    def working_models(cls) -> list[MeshModels]:
        """Those whose ranks are still in step."""
        job = cls.current()
        known = job._by_ranks.items()
        job._by_ranks = {at: each for at, each in known if not each.channel.has_destroyed_group}
        return [each for each in job._by_ranks.values() if each.channel.breakdown is None]

    def register(self, module: "ShardedModule", mesh: DeviceMesh) -> str:
        """Returns a key that is the same on all ranks, even if some shard other models too."""
        ranks = ranks_of(mesh)
        self._calls_by_ranks[ranks] += 1
        key = f"{len(ranks)}.{self._calls_by_ranks[ranks]}"
        self._modules[key, ranks] = module
        return key

    def add_model(self, root: ModuleState, key: str, root_mesh: DeviceMesh) -> None:
        """A collective, for the first model on its ranks. Later ones need only be served."""
        mesh = _matching.widest_mesh(root, root_mesh)
        ranks, working = ranks_of(mesh), self.working_models()
        if self._by_ranks.get(ranks) not in working:
            self._by_ranks[ranks] = MeshModels(MeshChannel(mesh, root.device), self._make_model)
        while key not in self._by_ranks[ranks].by_key:
            self._by_ranks[ranks].negotiator.announce_model(key)

    def _make_model(self, key: str, models: MeshModels) -> Model:
        ranks, known = models.channel.ranks, self._modules.items()
        root = next((each.state for (k, at), each in known if k == key and at <= ranks), None)
        _matching.check_same_on_every_rank(root, models.channel)
        assert root is not None
        # This includes modules that torch's own `fully_shard` has sharded.
        modules = [ShardedModule.of(state) for state in root.states_of_model()]
        for module in modules:
            module.units = module.state.convert_units()
        model = Model(key, root, [unit for module in modules for unit in module.units])
        for module in modules:
            module.model, module.models = model, models
        return model


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: dict[ShardedModule, ModuleCall] = {}  # The outermost comes first.
        self.forward_owners: dict[MeshModels, ShardedModule] = {}  # Whose call is the pass.


RUNNING = _Running()
MODULES_BY_NUMBER: weakref.WeakValueDictionary[int, "ShardedModule"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class ShardedModule:
    """The module, or the list of modules, of one call of `fully_shard`."""

    # These are set at the model's first forward, on any rank.
    units: Sequence[Unit] = ()
    model: Model
    models: MeshModels

    def __init__(self, native_state: Any, mesh: DeviceMesh | None = None) -> None:
        """Without a mesh it cannot be a root."""
        self.state = ModuleState.convert(native_state, self)
        self._number = next(_NUMBERS)
        MODULES_BY_NUMBER[self._number] = self
        if mesh is None:
            return
        self._mesh, self._key = mesh, Job.current().register(self, mesh)
        for module in self.state.modules:
            for name in ("sync_gradients", "clip_grad_norm_", "diagnose"):
                if not hasattr(type(module), name) and name not in dict(module.named_children()):
                    vars(module).setdefault(name, getattr(self, name))

    @staticmethod
    def of(state: Any, mesh: DeviceMesh | None = None) -> "ShardedModule":
        if isinstance(state, ModuleState):
            return cast(ShardedModule, state.owner)
        return ShardedModule(state, mesh)

    @functools.cached_property
    def units_below(self) -> list[Unit]:
        return [unit for state in self.state.states_below() for unit in self.of(state).units]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def connect_all_below(self) -> list["ShardedModule"]:
        """A module that was sharded after the first forward is the root of another model."""
        self.connect()
        below = [self.of(s) for s in self.state.states_below() if isinstance(s, ModuleState)]
        for module in below:
            module._connect()
        return below

    def connect(self) -> None:
        """A collective, the first time for each model."""
        load().note_sharded_forward_on_this_thread()
        self._connect()

    def _connect(self) -> None:
        if "model" in vars(self):
            return
        root = self.state.states_of_model()[0]
        if not isinstance(root, ModuleState):
            raise SyncError(
                f"a {type(self.state.modules[0]).__name__} was sharded by flexreduce.fully_shard, "
                "but the root module by torch's fully_shard. Use flexreduce's for the root too"
            )
        Job.current().add_model(root, self.of(root)._key, self.of(root)._mesh)

    # `sync_gradients`, `clip_grad_norm_` and `diagnose` become methods of the user's module.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def sync_gradients(self) -> None:
        """Takes the place of a backward, on a rank that has nothing to learn from in this step.

        The rank serves its shards to its peers until their backward ends, and receives its part of
        the mean gradient, to which it counts as zeros. It need not have run a forward. One call
        stands for one backward, however many sharded models that reaches. While gradient sync is
        off, it does nothing.
        """
        self.connect()
        if self.model.reduces_gradients and not self.model.is_accumulating:
            self.begin_stand_in([self.model]).close(has_failed=False)

    def begin_stand_in(self, models: Iterable[Model]) -> BackwardPass:
        """A pass that takes the place of a backward, once it is closed."""
        self.abandon_forward()
        self.models.timer.enter(load().StepPhase.BACKWARD)
        backward = BackwardPass(self.models)
        backward.reached.update((model.key, model) for model in models)
        backward.advance(Phase.BACKWARD)
        return backward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> torch.Tensor:
        """As `FlexDDP.clip_grad_norm_`, for the shards in this module and below, on any meshes."""
        units = [unit for module in self.connect_all_below() for unit in module.units]
        ranks, first = ranks_of(self._mesh), dict[torch.Tensor, int]()
        for unit in units:
            first |= dict.fromkeys(unit.shards, min(ranks & ranks_of(unit.mesh_info.mesh)))
        where = self._mesh.get_all_groups(), ranks, self.state.device
        return _clipping.clip_grad_norm_(
            first, *where, max_norm, norm_type, error_if_nonfinite, foreach
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def diagnose(self) -> Diagnosis:
        """As `FlexDDP.diagnose`. Every rank of the model's mesh must call it, between steps."""
        self.connect()
        if self.models.negotiator.phase is not Phase.OUTSIDE or running_backward():
            raise SyncError(
                f"diagnose() was called during a forward or backward on rank {dist.get_rank()}: "
                "call it between steps"
            )
        return self.models.diagnose()

    # Forward.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin_call(self, *unused: Any) -> None:
        self._connect()
        self._pop_call()  # A forward method may call its own module, or have been interrupted.
        calls = RUNNING.calls
        caller = next(reversed(calls), None)
        calls[self] = load().ModuleCall(self._number, calls[caller] if caller else None)
        load().set_running_call(calls[self])
        if backward := running_backward():  # A checkpoint is recomputing.
            backward.reach(self)
            return
        if caller is None or caller.model is not self.model:
            self.model.begin_forward()
        if self.models.negotiator.phase is not Phase.FORWARD:
            load().note_sharded_forward_on_this_thread()
            RUNNING.forward_owners[self.models] = self
            self.models.begin_forward(self.model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end_call(self, *unused: Any) -> None:
        if not self._pop_call() or running_backward():
            return
        has_failed = sys.exc_info()[0] is not None and self.state.undo_unfinished_forward()
        self.state.end_outermost_call()
        if RUNNING.forward_owners.get(self.models) is not self:
            return
        del RUNNING.forward_owners[self.models]
        if has_failed:
            self.models.negotiator.leave_pass()
        elif self.models.negotiator.phase is Phase.FORWARD:
            self.models.end_forward(self.model)

    def _pop_call(self) -> bool:
        """Ends this module's call and any inside it. Returns whether there was one."""
        calls = RUNNING.calls
        if self not in calls:
            return False
        load().set_running_call(calls[self].caller)
        while calls.popitem()[0] is not self:
            pass
        return True

    def abandon_forward(self) -> None:
        """No hook runs after Ctrl-C, or after a forward method has raised."""
        if "model" in vars(self) and (owner := RUNNING.forward_owners.pop(self.models, None)):
            owner._pop_call()
            self.models.negotiator.leave_pass()

    # What FSDP2 does in a pass.

    def on_backward_hook(self) -> None:
        backward = running_backward()
        if backward is None:
            raise SyncError(
                "flexreduce.fully_shard needs backward to be started by torch.autograd in Python"
            )
        backward.reach(self)
        load().on_sharded_hook()

    def want_gather(self, unit: Unit, options: GatherOptions) -> None:
        self.models.negotiator.want_gather(unit, options)

    def wait_for_gather(self, unit: Unit) -> None:
        self.models.negotiator.wait_for_gather(unit)

    def want_reduce(self, unit: Unit) -> None:
        negotiator = self.models.negotiator
        if backward := running_backward():
            backward.reach(self)
            if negotiator.phase is Phase.BACKWARD and (held := unit.held_gradients()):
                negotiator.reduce(unit, held)
        elif negotiator.phase is Phase.OUTSIDE:
            # Pipeline schedules reduce each unit by hand, on all ranks, after their last backward.
            negotiator.begin_pass(Phase.BACKWARD)
            negotiator.reduce(unit, unit.held_gradients())
            negotiator.leave_pass()
