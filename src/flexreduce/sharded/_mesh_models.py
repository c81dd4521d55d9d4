"""The sharded models that one set of ranks holds. They share their passes."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from flexreduce._build import load
from flexreduce._diagnose import DIAGNOSE_CALL, diagnose
from flexreduce._diagnose.advice import SHARDED_REMEDIES
from flexreduce._ranks.peers import global_ranks
from flexreduce._torch.engine import is_capturing
from flexreduce.diagnosis import Diagnosis
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._meeting import WRAPPER_STEP
from flexreduce.sharded._model import Model, Progress
from flexreduce.sharded._negotiator import Negotiator
from flexreduce.sharded._requests import Need, Phase, Request

# The label of every collective outside a pass. There `Join` makes ranks differ in where they are.
_OUTSIDE = ""


class MeshModels:
    def __init__(self, channel: MeshChannel, make_model: Callable[[str, "MeshModels"], Model]):
        """`make_model` is an exchange, which finds the model with a key on every rank."""
        self.channel = channel
        self.negotiator = Negotiator(channel, self._add_model)
        self.timer = load().StepTimer(channel.comm_device)
        self.by_key: weakref.WeakValueDictionary[str, Model] = weakref.WeakValueDictionary()
        self.training_thread = threading.get_ident()  # The one that last ran a forward.
        self.has_run_backward = False  # On this rank, since a loop of `accumulate` last began.
        self._make_model = make_model
        self._exist_on_any_rank = False
        self._members: weakref.WeakKeyDictionary[dist.ProcessGroup, frozenset[int]]
        self._members = weakref.WeakKeyDictionary()

    def _add_model(self, key: str) -> None:
        self.by_key[key] = model = self._make_model(key, self)
        for unit in model.units:
            self.negotiator.add_unit(unit)
        # The steps so far were other models'.
        self.timer = load().StepTimer(self.channel.comm_device)
        self._exist_on_any_rank = True

    # Forward.

    def begin_forward(self, model: Model) -> None:
        self.training_thread = threading.get_ident()
        self.timer.begin_forward(is_capturing(self.channel.comm_device))
        self.negotiator.begin_pass(Phase.FORWARD, model.key)

    def end_forward(self, model: Model) -> None:
        self.negotiator.end_pass_that_reduces_nothing(model.units)
        if torch.is_grad_enabled():
            return
        self.timer.enter(load().StepPhase.BEFORE_FORWARD)
        for unit in model.units:  # FSDP2 drops an unused prefetch only after a backward.
            if unit.is_sharded and unit.is_gathering:
                unit.drop_gathered_copy()

    # A rank that blocked on its peers in any other way could not serve them, so it asks first.

    def before_collective(
        self, group: dist.ProcessGroup, name: str, place: str, phase_outside_pass: Phase
    ) -> None:
        """`place` names the running module. The phase is that of a backward that has no pass."""
        members = self._members_in(group)
        subject = f"{name} among {len(members)} ranks"
        if self.negotiator.phase is not Phase.OUTSIDE:
            subject += f" in {place}" if place and self.negotiator.phase is Phase.FORWARD else ""
            labels = [subject]
        elif phase_outside_pass is Phase.OUTSIDE:
            subject, labels = "", [_OUTSIDE]
        else:  # Peers may be outside any backward, or may have reached a model in theirs.
            labels = [subject, _OUTSIDE]
        mine = Request(phase_outside_pass, Need.COLLECTIVE, subject=subject, labels=labels)
        self._meet_group(group, mine, "a collective of the script or its framework")

    def before_wrapper_waits(self, group: dist.ProcessGroup) -> None:
        mine = Request(Phase.OUTSIDE, Need.COLLECTIVE, subject=WRAPPER_STEP, labels=[WRAPPER_STEP])
        self._meet_group(group, mine, WRAPPER_STEP)

    def agree_to_overlap(self, group: dist.ProcessGroup) -> bool:
        if self._members_in(group) != self.channel.ranks or not self._exist_on_any_rank:
            return True
        return self.negotiator.agree_to_overlap()

    def _members_in(self, group: dist.ProcessGroup) -> frozenset[int]:
        if group not in self._members:
            self._members[group] = self.channel.ranks.intersection(global_ranks(group))
        return self._members[group]

    def _meet_group(self, group: dist.ProcessGroup, mine: Request, call: str) -> None:
        members, phase = self._members_in(group), self.negotiator.phase
        if len(members) < 2:
            return
        waiting = self.channel.waiting
        waiting.group, waiting.call = group, call
        if phase is not Phase.OUTSIDE and call is WRAPPER_STEP:
            self.negotiator.meet(mine._replace(phase=phase), members)
        elif phase is not Phase.OUTSIDE:
            self.negotiator.meet_in_pass(mine, members, group)
        # Outside a pass, the ranks that are not in the group may never post a request.
        elif members == self.channel.ranks and self._exist_on_any_rank:
            self._meet_outside_pass(mine)
        waiting.group = waiting.call = None

    def _meet_outside_pass(self, mine: Request) -> None:
        idle = [each for each in self.by_key.values() if each.progress != Progress.AWAITS_BACKWARD]
        gathered = [unit for model in idle for unit in model.units if unit.has_gathered_copy]
        mine = mine._replace(models=[*self.by_key], gathered=[unit.number for unit in gathered])
        self.negotiator.begin_pass(mine.phase)
        try:
            requests = self.negotiator.meet(mine, self.channel.ranks)
        finally:
            self.negotiator.leave_pass()
        if not all(mine.labels[-1] in request.labels for request in requests):
            return  # Some ranks are in a pass.
        self._exist_on_any_rank = any(request.models for request in requests)
        # After uneven forwards, `parameters()` must again give one kind of tensor on all ranks.
        for unit in gathered:
            if not all(unit.number in request.gathered for request in requests):
                unit.drop_gathered_copy()

    def exchange_between_passes(self, line: str, call: str) -> Sequence[str]:
        """Serves until all ranks have come to this `call`, which errors and stall reports name."""
        self.channel.waiting.call = call
        self._meet_outside_pass(
            Request(Phase.OUTSIDE, Need.COLLECTIVE, subject=call, labels=[call])
        )
        self.channel.waiting.call = None
        return self.channel.exchange(line)

    def diagnose(self) -> Diagnosis:
        exchange = partial(self.exchange_between_passes, call=DIAGNOSE_CALL)
        return diagnose(dist.get_rank(), self.timer, SHARDED_REMEDIES, exchange)
