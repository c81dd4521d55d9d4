"""Posts this rank's requests, and serves those of its peers until its own is met."""

import logging
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from flexreduce._torch.fsdp_unit import GatherOptions, Unit
from flexreduce._torch.selective_checkpoints import HiddenFromCheckpoints
from flexreduce.sharded import _meeting
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._recordings import Step
from flexreduce.sharded._requests import (
    Collective,
    Gather,
    Need,
    Operation,
    Phase,
    Reduce,
    Request,
    choose_operations,
    furthest_behind,
)
from flexreduce.sharded._runner import GRADIENTS_LINE, Blocked, Runner

_LOG = logging.getLogger("flexreduce")


class _Outcome(NamedTuple):
    requests: Sequence[Request]
    operations: Sequence[Operation] = ()  # Those that ran.
    may_go: bool = False  # For a rank at a collective, or at the end of its pass.


class Negotiator:
    def __init__(self, channel: MeshChannel, add_model: Callable[[str], None]) -> None:
        self.channel = channel
        self.runner = Runner(channel)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.phase = Phase.OUTSIDE
        self.optimizer_steps = 0
        self._add_model = add_model
        self._positions: list[int] = []  # By unit number.
        self._last_position = -1  # Of the unit that this forward ran last.
        self._stepped_in_backward: set[int] = set()  # Units, by a hook that their reduce ran.
        self._phase_of_named_pass = Phase.OUTSIDE
        self._model_of_new_pass = ""  # Until this rank's first request in that pass.
        self._use_digest = 0
        self._groups_of_pass: dict[frozenset[int], dist.ProcessGroup] = {}  # The user's.

    def add_unit(self, unit: Unit) -> None:
        unit.number = len(self._positions)
        self.units[unit.number] = unit
        self._positions.append(unit.number)
        self.runner.add_unit(unit)

    def begin_pass(self, phase: Phase, model: str = "") -> None:
        """A pass with no model has no recording."""
        if self.phase is not Phase.OUTSIDE:  # A forward may call backward, or be interrupted.
            self.leave_pass()
        self.phase, self._last_position, self._model_of_new_pass = phase, -1, model

    def leave_pass(self) -> None:
        self.phase, self._model_of_new_pass = Phase.OUTSIDE, ""
        self._stepped_in_backward.clear()
        self._groups_of_pass.clear()
        self.runner.leave_pass()
        for unit in self.units.values():
            unit.watch_shards_of_gathered_copy()

    def end_pass_that_reduces_nothing(self, units: Iterable[Unit]) -> None:
        """Serves until all ranks have ended theirs, since this one may not be back for long.

        `units` are those of the pass's models. A rank that holds them all needs no peer.
        """
        has_asked = not self._model_of_new_pass
        try:
            if has_asked or not all(unit.is_whole_on_all_ranks for unit in units):
                self.meet(Request(self.phase, Need.END))
        finally:
            self.leave_pass()

    # What a rank can wait for.

    def want_gather(self, unit: Unit, options: GatherOptions) -> None:
        """As a rule this waits for no rank: the gather is asked for with the next request."""
        self.runner.wanted[unit] = options
        self.runner.prefetch_if_recorded(unit)
        is_outside = self.phase is Phase.OUTSIDE
        if is_outside or (options.async_op and not unit.unshard_async_op):  # `unshard()` by hand.
            self._serve_until_gathering(unit)
        if is_outside:
            self.leave_pass()

    def wait_for_gather(self, unit: Unit) -> None:
        try:
            with Blocked(), HiddenFromCheckpoints():
                self._serve_until_gathering(unit)
                if unit.is_gathering and unit.is_in_forward:
                    self.runner.lookahead.keep_gather_buffer(unit)
                unit.finish_gather()
        except Exception:
            self.channel.check_not_aborted()
            raise

    def _serve_until_gathering(self, unit: Unit) -> None:
        while unit in self.runner.wanted:
            if self.runner.is_replaying:
                self.runner.replay_next()
            else:
                self._ask(Request(self.phase, Need.GATHER), needed=unit)
        self._last_position = self._positions[unit.number]
        if unit.uses_symmetric_memory:  # Its buffer is freed once the unit has been used.
            self._use_digest = zlib.crc32(str(unit.number).encode(), self._use_digest)

    def reduce(self, unit: Unit, present: int) -> None:
        unit.finish_tensor_parallel_sums()
        mine = Reduce(unit.number, present, unit.all_reduce_grads)
        ran: Sequence[Step] = ()
        self.runner.awaited = unit
        while not any(isinstance(each, Reduce) and each.unit == unit.number for each in ran):
            if self.runner.is_replaying:
                ran = [self.runner.replay_next(mine)]
            else:
                reduces = [(self._positions[unit.number], mine)]
                ran = self._ask(Request(self.phase, Need.REDUCE, reduces=reduces)).operations
        self.runner.awaited = None

    def reduce_leftovers(self) -> None:
        """Reduces the gradients that no hook of FSDP2 has, such as those of a first layer."""
        for _, unit in sorted(self.units.items(), key=lambda u: (-self._positions[u[0]], -u[0])):
            # A recording may hold only some of the parameters, so one reduce is not always enough.
            while unit.reduce_grads and (held := unit.held_gradients()):
                self.reduce(unit, held)

    def announce_model(self, model: str) -> None:
        """Returns when all ranks have added this model, or another that came before it."""
        self.runner.finish_replay()
        self._ask(Request(self.phase, Need.NEW_MODEL, subject=model))
        if self.phase is Phase.OUTSIDE:
            self.leave_pass()

    def agree_to_overlap(self) -> bool:
        requests = self._ask(Request(Phase.OUTSIDE, Need.OVERLAP)).requests
        self.leave_pass()
        return all(request.need is Need.OVERLAP for request in requests)

    def meet_in_pass(
        self, mine: Request, members: frozenset[int], group: dist.ProcessGroup
    ) -> None:
        """Returns when this rank may issue its collective. In a recording only `members` meet."""
        # Connecting the members takes a collective on their group, which must hold no other rank.
        can_connect = members == self.channel.ranks or len(members) == group.size()
        mine = mine._replace(phase=self.phase, can_be_recorded=can_connect)
        self._groups_of_pass.setdefault(members, group)
        collective = self.runner.awaited = Collective(members)
        while not self.runner.replay_up_to(collective, mine.subject):
            if self._ask(mine, members=members).may_go:
                self.runner.recordings.record(collective)
                break
        self.runner.awaited = None

    def meet(self, mine: Request, members: frozenset[int] = frozenset()) -> Sequence[Request]:
        """Serves until this rank may issue its collective, among `members`, or may end its pass."""
        self.runner.finish_replay()
        if mine.need is Need.END:
            self.runner.wanted.clear()
        while not (outcome := self._ask(mine, members=members)).may_go:
            pass
        return outcome.requests

    def end_reducing(self, requests: Sequence[Request]) -> list[Unit]:
        """All ranks have ended a backward with these requests.

        Returns the units that it reduced, or whose shards got a gradient on this rank.
        """
        if any(request.has_departed for request in requests):
            self.runner.clear_gradients_that_no_rank_had()
        self.optimizer_steps = 0
        self.runner.lookahead.end_step()
        self.channel.waiting.round += 1
        return [unit for number in self.runner.contributed if (unit := self.units.get(number))]

    # One exchange.

    def _ask(
        self, mine: Request, needed: Unit | None = None, members: frozenset[int] = frozenset()
    ) -> _Outcome:
        mine = self._complete(mine, needed)
        # A sub-mesh's gradients go on a line of their own, which lets the requests still be equal.
        on_sub_meshes = [
            self.runner.gradients_line(each.unit, each.present)
            for _, each in mine.reduces
            if each.unit in self.runner.sub_meshes
        ]
        heard = self.channel.exchange("\n".join([mine.encode(), *on_sub_meshes]))
        lines = [line for line in heard if not line.startswith(GRADIENTS_LINE)]
        requests = [mine] if len(lines) == 1 else [Request.decode(line) for line in lines]
        if any(request.has_departed for request in requests):
            for unit in self.units.values():  # That rank may only have given its shard.
                unit.was_gathered_by_all_ranks = False
        if len(requests) > 1:
            self._leave_symmetric_memory()
            self.runner.lookahead.note_different_requests()
        return self.runner.in_step_with_peers(self._serve, mine, requests, members, heard)

    def _serve(
        self,
        mine: Request,
        requests: Sequence[Request],
        members: frozenset[int],
        heard: Sequence[str],
    ) -> _Outcome:
        recordings = self.runner.recordings
        if new := [r.subject for r in requests if r.need is Need.NEW_MODEL]:
            recordings.abandon_pass()
            self._add_model(min(new))
            return _Outcome(requests)
        self._check_optimizer_steps(mine, requests)
        self._learn_positions(requests)
        if len(requests) > 1 or not self._fits_a_recording(mine):
            recordings.abandon_pass()
        elif mine.need is Need.END:
            for each in self._groups_of_pass.items() if recordings.end_pass() else ():
                self.channel.connect_subgroup(*each)
        elif mine.pass_name and (recording := recordings.open_pass(mine.pass_name)):
            self.runner.begin_replay(
                (step, None if isinstance(step, Collective) else self._unit(step))
                for step in recording
            )
            return _Outcome(requests)
        operations = choose_operations(requests)
        for operation in operations:
            if isinstance(operation, Reduce) and operation.unit in self.runner.sub_meshes:
                present = self.runner.gradients_on_own_meshes(heard)[operation.unit]
                operation = operation._replace(present=present)
            self._run(operation, all(operation in request.operations for request in requests))
        may_go = len(requests) == 1 or self._may_go(mine, requests, members)
        return _Outcome(requests, operations, may_go)

    def _leave_symmetric_memory(self) -> None:
        """NCCL needs all ranks to pass the same symmetric buffers, which only equal graphs do."""
        self._use_digest = 0
        units = [unit for unit in self.units.values() if unit.uses_symmetric_memory]
        for unit in units:
            unit.use_ordinary_memory()
        if units and dist.get_rank() == min(self.channel.ranks):
            _LOG.warning(
                "flexreduce: the ranks have run different graphs, which set_symm_mem_for_comm() "
                "does not allow. Training goes on with exact gradients, in ordinary memory"
            )

    def _fits_a_recording(self, unanimous: Request) -> bool:
        if unanimous.pass_name:
            self._phase_of_named_pass = unanimous.phase
        # A backward may begin in a frozen model and go on to reduce. The next one that begins
        # alike may not, and could then not take back the zeros that a recording had reduced.
        has_same_phase = unanimous.phase is self._phase_of_named_pass
        is_regular = unanimous.need is not Need.COLLECTIVE or unanimous.can_be_recorded
        return has_same_phase and is_regular and not unanimous.has_departed

    def _run(self, operation: Operation, is_for_all_ranks: bool) -> None:
        unit, steps_before = self._unit(operation), self.optimizer_steps
        if operation.unit in self._stepped_in_backward:
            self.channel.give_up(
                f"a hook has stepped the optimizer of {unit.name} during backward, and a rank "
                "needs that unit again. With an optimizer in backward, all ranks must run their "
                "units in one order, and none under two reentrant checkpoints. Or step afterwards"
            )
        self.runner.run(operation, unit, is_for_all_ranks)
        if self.optimizer_steps != steps_before:
            self._stepped_in_backward.add(operation.unit)

    def _complete(self, request: Request, needed: Unit | None) -> Request:
        gathers = []
        for unit in self.runner.wanted:
            position = self._positions[unit.number]
            if unit is needed and self.phase is Phase.FORWARD:
                position = max(position, self._last_position + 1)
            gathers.append((position, Gather(unit.number, unit.is_sharded_post_forward)))
        request = request._replace(
            gathers=gathers,
            optimizer_steps=self.optimizer_steps,
            has_departed=self.runner.has_departed
            or (request.need is Need.END and self.runner.recordings.has_other_groups_than_before),
            use_digest=self._use_digest,
        )
        model, self._model_of_new_pass = self._model_of_new_pass, ""
        if model and (request.need in (Need.GATHER, Need.REDUCE) or request.can_be_recorded):
            return request._replace(pass_name=self._name_pass(model, request))
        return request

    def _name_pass(self, model: str, first: Request) -> str:
        """Equal for passes that are likely to run the same operations. Empty for no recording."""
        units = list(self.units.values())
        if self.phase.can_reduce and not all(unit.can_reduce_zeros_unnoticed for unit in units):
            return ""
        if any(unit.uses_symmetric_memory for unit in units):
            return ""  # Peers would not hear in time that a rank has left the recording.
        # A wrong recording moves gradients in their buffer, which can change the bits.
        if torch.are_deterministic_algorithms_enabled():
            return ""
        start = [operation.unit for operation in first.operations]
        setup = [(unit.number, unit.reduce_grads, unit.is_sharded) for unit in units]
        digest = zlib.crc32(repr((start, setup, torch.is_grad_enabled())).encode())
        return f"{model} {self.phase.name} {digest}"

    def _learn_positions(self, requests: Sequence[Request]) -> None:
        """Units start in the order of their definition, and move behind those that ran before."""
        for request in requests:
            for position, gather in request.gathers:
                self._positions[gather.unit] = max(self._positions[gather.unit], position)

    def _unit(self, operation: Operation) -> Unit:
        unit = self.units.get(operation.unit)
        if unit is None:
            self.channel.give_up(
                f"rank {dist.get_rank()} has deleted a sharded model that another rank still runs. "
                "Keep a reference to it until all ranks have finished with it"
            )
        return unit

    def _check_optimizer_steps(self, mine: Request, requests: Sequence[Request]) -> None:
        """A rank that stepped early would hand out new weights in its peers' passes."""
        uses_weights = any(r.gathers or r.phase is Phase.BACKWARD for r in requests)
        if uses_weights and len({request.optimizer_steps for request in requests}) > 1:
            self.channel.give_up(_meeting.explain_uneven_steps(self._whereabouts(mine)))

    def _may_go(self, mine: Request, requests: Sequence[Request], members: frozenset[int]) -> bool:
        needs = {request.need for request in furthest_behind(requests)}
        if needs & {Need.GATHER, Need.REDUCE, Need.OVERLAP}:
            return False
        everyone = self._whereabouts(mine, members) if Need.COLLECTIVE in needs else ()
        if ranks := _meeting.ranks_whose_group_has_arrived(everyone):
            return dist.get_rank() in ranks
        phases = _meeting.phases_that_may_end(requests)
        if not phases:
            self.channel.give_up(_meeting.explain_deadlock(everyone))
        return mine.need is Need.END and mine.phase in phases

    def _whereabouts(
        self, mine: Request, members: frozenset[int] = frozenset()
    ) -> Sequence[_meeting.Whereabouts]:
        digest = zlib.crc32(repr(sorted(members)).encode())
        here = _meeting.Whereabouts(dist.get_rank(), mine, len(members), digest)
        return [_meeting.Whereabouts.decode(line) for line in self.channel.exchange(here.encode())]
