"""Follows the forwards and backwards of the sharded models that one set of ranks holds."""

import weakref
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from flexreduce import _engine
from flexreduce._build import load
from flexreduce._connect.peers import global_ranks
from flexreduce._diagnose import DIAGNOSE_CALL, diagnose
from flexreduce._diagnose.advice import SHARDED_REMEDIES
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import PeerBackwardError, SyncError
from flexreduce.sharded import _models
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._requests import Need, Phase, Request
from flexreduce.sharded._server import Server
from flexreduce.sharded._timing import Blocked, count_gradient_bytes
from flexreduce.sharded._unit import Unit

if TYPE_CHECKING:
    from flexreduce.sharded._state import State


class EngineCall(Enum):
    """The outermost call of the autograd engine."""

    BACKWARD = auto()
    AUTOGRAD_GRAD = auto()  # Or a backward whose `inputs` are not parameters.


class Passes:
    """A *model* is a root module with the units below it, and is known by its root's state."""

    engine_call: ClassVar[EngineCall | None] = None
    by_ranks: ClassVar[dict[frozenset[int], "Passes"]] = {}

    def __init__(self, channel: MeshChannel) -> None:
        self.server = Server(channel, self._add_model)
        self.timer = load().StepTimer(channel.home)
        self._models: weakref.WeakValueDictionary[str, State] = weakref.WeakValueDictionary()
        self._forward_owner: State | None = None  # The outermost module that is running.
        self._awaiting_backward: weakref.WeakSet[State] = weakref.WeakSet()
        self._run_since_step: weakref.WeakSet[State] = weakref.WeakSet()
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
        # The steps so far were those of other models.
        self.timer = load().StepTimer(self.server.channel.home)
        self._has_models_on_any_rank = True

    # Forward.

    def begin_forward(self, state: "State") -> None:
        if self.engine_call:  # A checkpoint is recomputing.
            self.reach(state.root)
            return
        self._run_since_step.add(state.root)
        if torch.is_grad_enabled():
            self._awaiting_backward.add(state.root)
        if self._forward_owner is None:
            self._forward_owner = state
            self.timer.begin_forward(_engine.is_capturing(self.server.channel.home))
            self.server.begin_pass(Phase.FORWARD, state.root.key)

    def is_forward_of(self, state: "State") -> bool:
        return state is self._forward_owner and self.engine_call is None

    def end_forward(self, state: "State") -> None:
        """Serves until all ranks have ended theirs, since this one may not be back for long."""
        try:
            self.server.meet(Request(Phase.FORWARD, Need.END))
        finally:
            self.leave_forward()
        if torch.is_grad_enabled():
            return
        self.timer.enter(load().StepPhase.BEFORE_FORWARD)
        # FSDP2 drops an unused prefetch after backward. With none, it could outlive the weights.
        for unit in state.units:
            if unit.is_sharded and unit.has_gathered_copy:
                unit.drop_gathered_copy()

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
        waiting = self.server.channel.waiting
        waiting.group, waiting.call = group, "a collective of the script or its framework"
        subject = f"{name} among {len(members)} ranks"
        if phase is not Phase.OUTSIDE:
            running = [unit for unit in self.server.units.values() if unit.is_in_forward]
            if phase is Phase.FORWARD and running:
                subject += f" in {max(running, key=lambda unit: unit.entered_at).name}"
            self.server.meet(Request(phase, Need.COLLECTIVE, subject=subject), members)
        # Outside a pass, the ranks that are not in the group may never post a request.
        elif members == ranks and self._has_models_on_any_rank:
            self._meet_outside_pass(subject)
        waiting.group = waiting.call = None

    def _meet_outside_pass(self, subject: str) -> None:
        mine = Request(Phase.OUTSIDE, Need.COLLECTIVE, models=[*self._models])
        # Peers may come to the same collective later in their backward, having reached a model.
        if self.engine_call:
            is_backward = self.engine_call is EngineCall.BACKWARD
            self.server.begin_pass(Phase.CONSTANT_BACKWARD if is_backward else Phase.LOCAL_BACKWARD)
            self.server.meet(
                mine._replace(phase=self.server.phase, subject=subject), self.server.channel.ranks
            )
            self.server.leave_pass()
            return
        gathered = [
            unit
            for unit in self.server.units.values()
            if unit.has_gathered_copy and unit.state.root not in self._awaiting_backward
        ]
        mine = mine._replace(gathered=[unit.number for unit in gathered])
        requests = self.server.meet(mine, self.server.channel.ranks)
        self.server.leave_pass()
        self._has_models_on_any_rank = any(request.models for request in requests)
        # After uneven forwards, `parameters()` must again give one kind of tensor on all ranks.
        for unit in gathered:
            if not all(unit.number in request.gathered for request in requests):
                unit.drop_gathered_copy()

    def diagnose(self) -> Diagnosis:
        rank, channel = dist.get_rank(), self.server.channel
        if self.engine_call or self._forward_owner:
            raise SyncError(
                f"diagnose() was called during a forward or backward on rank {rank}: call it "
                "between steps"
            )

        def exchange(line: str) -> Sequence[str]:
            channel.waiting.call = DIAGNOSE_CALL
            self.server.leave_pass()
            self._meet_outside_pass("diagnose()")  # A peer may still need this rank's shards.
            channel.waiting.call = None
            return channel.exchange(line)

        return diagnose(rank, self.timer, SHARDED_REMEDIES, exchange)

    # What the user does to parameters.

    def before_optimizer_step(self, stepped: set[torch.Tensor]) -> None:
        self.server.optimizer_steps += 1
        if self.server.phase is not Phase.OUTSIDE:
            return
        for unit in self.server.units.values():
            if unit.parameters_among(stepped):
                self._run_since_step.discard(unit.state.root)
                # A forward with no backward leaves some units gathered. FSDP2 would go on to use
                # those copies, which this step is about to make outdated.
                if unit.has_gathered_copy:
                    unit.drop_gathered_copy()

    def units_that_hide_gradients(self) -> list[Unit]:
        """Those with gradients that `zero_grad()` does not see, or with the other form in view."""
        if self.server.phase.runs_backwards:
            return []
        return [u for u in self.server.units.values() if not u.is_sharded or u.held_gradients()]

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
            self.timer.enter(load().StepPhase.BACKWARD)
            self.server.begin_pass(Phase.BACKWARD)
            self.end_engine_call(has_raised=False)

    def stand_in_for_backward(self, find_parameters: Callable[[], set[torch.Tensor]]) -> None:
        """For a backward that has ended, and may have been meant for a model it never reached."""
        if self.server.phase is not Phase.OUTSIDE:
            return
        units = [u for root in self._run_since_step if root.reduces_gradients for u in root.units]
        if not units:
            return
        parameters = find_parameters()
        if any(unit.parameters_among(parameters) for unit in units):
            # It has raised on its way to the model, or has gone through no output of a unit.
            self.server.begin_pass(Phase.BACKWARD)
        elif not parameters:
            self.server.begin_pass(Phase.CONSTANT_BACKWARD)

    def end_engine_call(self, has_raised: bool) -> None:
        reached, self._reached, phase = self._reached, {}, self.server.phase
        if phase is Phase.FORWARD:
            for root in reached.values():
                root.end_autograd_grad_in_forward()
        if not phase.runs_backwards:
            return
        try:
            if phase.can_reduce:
                self._end_reducing_backward(reached, has_raised)
                return
            for root in reached.values():
                root.end_backward()
                self._awaiting_backward.discard(root)
            self.server.meet(Request(phase, Need.END))
        finally:
            self.server.leave_pass()

    def _end_reducing_backward(self, reached: dict[str, "State"], has_raised: bool) -> None:
        if self.server.phase is Phase.BACKWARD and not has_raised:
            self.server.reduce_leftovers()
        failure = f"rank {dist.get_rank()}" if has_raised else ""
        mine = Request(self.server.phase, Need.END, subject=failure, models=sorted(reached))
        requests = self.server.meet(mine)
        phases = {request.phase for request in requests}
        if Phase.BACKWARD not in phases or not all(phase.can_reduce for phase in phases):
            return  # The backward was indeed about something else.
        keys = {unit.state.root.key for unit in self.server.end_reducing(requests)}
        keys.update(key for request in requests for key in request.models)
        failures = [request.subject for request in requests if request.subject]
        roots = [root for key, root in self._models.items() if key in keys]
        with Blocked():  # On a GPU this is where backward waits for the last reduce.
            for root in roots:
                for unit in root.units if failures else ():
                    unit.drop_unreduced_gradients()
                root.end_backward()
                self._awaiting_backward.discard(root)
        if not failures:
            sent, skipped = count_gradient_bytes(roots, self.server.runner.reduced)
            self.timer.end_step(self.server.channel.waiting.round - 1, sent, skipped)
        elif not has_raised:
            raise PeerBackwardError(
                f"backward raised on {failures[0]}, so this step's gradients are incomplete. Call "
                "zero_grad() on every rank, then repeat or skip the step"
            )
