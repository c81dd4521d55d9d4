"""Follows the forwards and backwards of the sharded models that one set of ranks holds."""

import weakref
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from flexreduce._connect.peers import global_ranks
from flexreduce.errors import PeerBackwardError
from flexreduce.sharded import _models
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._requests import Need, Phase
from flexreduce.sharded._server import Server
from flexreduce.sharded._unit import Unit

if TYPE_CHECKING:
    from flexreduce.sharded._state import State


class EngineCall(Enum):
    """The outermost call of the autograd engine."""

    BACKWARD = auto()
    AUTOGRAD_GRAD = auto()


class Passes:
    """A *model* is a root module with the units below it, and is known by its root's state."""

    engine_call: ClassVar[EngineCall | None] = None
    by_ranks: ClassVar[dict[frozenset[int], "Passes"]] = {}

    def __init__(self, channel: MeshChannel) -> None:
        self.server = Server(channel, self._add_model)
        self._models: weakref.WeakValueDictionary[str, State] = weakref.WeakValueDictionary()
        self._forward_owner: State | None = None  # The outermost module that is running.
        self._awaiting_backward: weakref.WeakSet[State] = weakref.WeakSet()
        self._reached: dict[str, State] = {}  # By the current backward.
        self._has_models_on_any_rank = False
        self._members: weakref.WeakKeyDictionary[dist.ProcessGroup, frozenset[int]]
        self._members = weakref.WeakKeyDictionary()

    @classmethod
    def all(cls) -> list["Passes"]:
        for ranks, passes in list(cls.by_ranks.items()):
            if passes.server.channel.has_destroyed_group:
                del cls.by_ranks[ranks]
        return [each for each in cls.by_ranks.values() if each.server.channel.breakdown is None]

    @classmethod
    def of_new_model(cls, root: "State") -> "Passes":
        """A collective, for the first model on its ranks. Later ones need only be served."""
        mesh, ranks = _models.widest_mesh(root)
        if cls.by_ranks.get(ranks) not in cls.all():
            cls.by_ranks[ranks] = Passes(MeshChannel(mesh, root._device))
        passes = cls.by_ranks[ranks]
        while root.key not in passes._models:
            passes.server.announce_model(root.key)
        return passes

    def _add_model(self, key: str) -> None:
        root = _models.find_on_every_rank(key, self.server.channel)
        for unit in root.convert_tree(self):
            self.server.add_unit(unit)
        self._models[key] = root
        self._has_models_on_any_rank = True

    # Forward.

    def begin_forward(self, state: "State") -> None:
        if self.engine_call:  # A checkpoint is recomputing.
            self.reach(state.root)
            return
        if torch.is_grad_enabled():
            self._awaiting_backward.add(state.root)
        if self._forward_owner is None:
            self._forward_owner = state
            self.server.begin_pass(Phase.FORWARD, state.root.key)

    def is_forward_of(self, state: "State") -> bool:
        return state is self._forward_owner and self.engine_call is None

    def end_forward(self) -> None:
        """Serves until all ranks have ended theirs, since this one may not be back for long."""
        try:
            self.server.meet(Need.END)
        finally:
            self.leave_forward()

    def leave_forward(self) -> None:
        self._forward_owner = None
        self.server.leave_pass()

    # What the units ask for.

    def want_gather(self, unit: Unit, async_op: bool, state: TrainingState) -> None:
        """As a rule this waits for no rank: the gather is asked for with the next request."""
        self.server.runner.wanted[unit] = async_op, state
        self.server.runner.prefetch_if_planned(unit)
        is_outside = self.server.phase is Phase.OUTSIDE
        if is_outside or (async_op and not unit.unshard_async_op):  # The user called `unshard`.
            self.server.wait_for_gather(unit)
        if is_outside:
            self.server.leave_pass()

    def reduce(self, unit: Unit) -> None:
        if self.engine_call:
            self.reach(unit.state.root)
            if self.server.phase is Phase.BACKWARD and (held := unit.held_gradients()):
                self.server.reduce(unit, held)
        elif self.server.phase is Phase.OUTSIDE:
            # Pipeline schedules reduce each unit by hand, on all ranks, after their last backward.
            self.server.begin_pass(Phase.BACKWARD)
            self.server.reduce(unit, unit.held_gradients())
            self.server.leave_pass()

    def before_collective(self, group: dist.ProcessGroup, name: str) -> None:
        """A rank that blocked in a collective of the user's could not serve, so it asks first."""
        ranks = self.server.channel.ranks
        if group not in self._members:
            self._members[group] = ranks.intersection(global_ranks(group))
        members, phase = self._members[group], self.server.phase
        if len(members) < 2:
            return
        self.server.channel.waiting.group = group
        if phase is not Phase.OUTSIDE:
            subject = f"{name} among {len(members)} ranks"
            running = [unit for unit in self.server.units.values() if unit.is_in_forward]
            if phase is Phase.FORWARD and running:
                subject += f" in {max(running, key=lambda unit: unit.entered_at).name}"
            self.server.meet(Need.COLLECTIVE, subject, members=members)
        # Outside a pass, the ranks that are not in the group may never post a request.
        elif members == ranks and self._has_models_on_any_rank:
            requests = self.server.meet(Need.COLLECTIVE, models=[*self._models], members=members)
            self._has_models_on_any_rank = any(request.models for request in requests)
            self.server.leave_pass()
        self.server.channel.waiting.group = None

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.server.optimizer_steps += 1
        whole = [unit for unit in self.server.units.values() if not unit.is_sharded]
        if not whole or self.server.phase is not Phase.OUTSIDE:
            return
        # A forward with no backward leaves some units gathered. FSDP2 would go on to use those
        # copies, which this step is about to make outdated.
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        for unit in whole:
            if any(param.sharded_param in stepped for param in unit.fsdp_params):
                unit._to_sharded()

    # Backward.

    def reach(self, root: "State") -> None:
        """The current call of the engine has come to this model."""
        if root.key in self._reached:
            return
        self._reached[root.key] = root
        is_backward = self.engine_call is EngineCall.BACKWARD
        if self.server.phase is Phase.FORWARD and not is_backward:
            return  # The model calls `autograd.grad` in its forward.
        self._forward_owner = None
        phase = Phase.BACKWARD if is_backward and root.reduces_gradients else Phase.LOCAL_BACKWARD
        if not self.server.phase.runs_backwards:
            self.server.begin_pass(phase, root.key)
        self.server.phase = max(self.server.phase, phase)

    def sync_gradients(self, root: "State") -> None:
        if root.reduces_gradients:
            self._forward_owner, self._reached[root.key] = None, root
            self.server.begin_pass(Phase.BACKWARD)
            self.end_engine_call(EngineCall.BACKWARD, has_raised=False)

    def end_engine_call(self, call: EngineCall, has_raised: bool) -> None:
        reached, self._reached = self._reached, {}
        if self.server.phase is Phase.FORWARD:
            for root in reached.values():
                root.end_autograd_grad_in_forward()
            return
        if not reached:
            expected = [root for root in self._awaiting_backward if root.reduces_gradients]
            if call is EngineCall.AUTOGRAD_GRAD or not expected:
                return
            # The loss may be a constant, because this rank had nothing to learn from.
            self.server.begin_pass(Phase.UNRELATED_BACKWARD)
            if any(unit.held_gradients() for root in expected for unit in root.units):
                self.server.phase = Phase.BACKWARD
        try:
            if self.server.phase.can_reduce:
                self._end_reducing_backward(reached, has_raised)
                return
            for root in reached.values():
                root.end_backward()
                if call is EngineCall.BACKWARD:
                    self._awaiting_backward.discard(root)
            self.server.meet(Need.END)
        finally:
            self.server.leave_pass()

    def _end_reducing_backward(self, reached: dict[str, "State"], has_raised: bool) -> None:
        if self.server.phase is Phase.BACKWARD and not has_raised:
            self.server.reduce_leftovers()
        failure = f"rank {dist.get_rank()}" if has_raised else ""
        requests = self.server.meet(Need.END, failure, sorted(reached))
        phases = {request.phase for request in requests}
        if Phase.BACKWARD not in phases or not all(phase.can_reduce for phase in phases):
            return  # The backward was indeed about something else.
        keys = {unit.state.root.key for unit in self.server.end_reducing(requests)}
        keys.update(key for request in requests for key in request.models)
        failures = [request.subject for request in requests if request.subject]
        for key, root in list(self._models.items()):
            for unit in root.units if failures else ():
                unit.drop_unreduced_gradients()
            if key in keys:
                root.end_backward()
                self._awaiting_backward.discard(root)
        if failures and not has_raised:
            raise PeerBackwardError(
                f"backward raised on {failures[0]}, so this step's gradients are incomplete. Call "
                "zero_grad() on every rank, then repeat or skip the step"
            )
