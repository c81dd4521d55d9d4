"""Posts this rank's requests, and runs the operations that all ranks derive from them."""

import contextlib
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from flexreduce.sharded import _meeting
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._plans import Plans
from flexreduce.sharded._requests import (
    Gather,
    Need,
    Operation,
    Phase,
    Reduce,
    Request,
    choose_operations,
    furthest_behind,
)
from flexreduce.sharded._unit import Unit


class Server:
    # The channel of the server that is running an operation, whose collectives need no request.
    busy_channel: ClassVar[MeshChannel | None] = None

    def __init__(self, channel: MeshChannel, add_model: Callable[[str], None]) -> None:
        self.channel = channel
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.phase = Phase.OUTSIDE
        self.optimizer_steps = 0
        self._add_model = add_model
        self._positions: list[int] = []  # By unit.
        self._last_position = -1  # Of the unit that this forward ran last.
        self._wanted: dict[Unit, tuple[bool, TrainingState]] = {}  # Gathers, with their arguments.
        self._plans = Plans()
        self._unopened_pass = ""  # Its name, until this rank's first request in it.
        self._plan: deque[tuple[Operation, Unit]] = deque()  # What remains of it.
        self._has_left_plan = False
        # By unit: the gradients that a plan has made, and those that this rank really contributed.
        self._made_by_plan: dict[Unit, int] = {}
        self._contributed: dict[int, int] = {}
        # By FSDP2's communication context: the last gather that this rank ran for others.
        self._given: dict[Any, torch.Event | None] = {}

    def add_unit(self, unit: Unit) -> None:
        unit.number = len(self._positions)
        self.units[unit.number] = unit
        self._positions.append(unit.number)
        self.channel.abort_on_breakdown(unit.process_groups())

    def begin_pass(self, phase: Phase, model: str) -> None:
        self.finish_plan()
        self.phase, self._last_position, self._unopened_pass = phase, -1, model
        self._made_by_plan.clear()
        self._contributed.clear()

    def leave_pass(self) -> None:
        self.finish_plan()
        self.phase, self._unopened_pass, self._has_left_plan = Phase.OUTSIDE, "", False
        self._wanted.clear()
        self._order_after_given_shards()

    # What a rank can ask for.

    def want_gather(self, unit: Unit, async_op: bool, state: TrainingState) -> None:
        """Waits for no rank: the gather is asked for together with whatever is needed next."""
        self._wanted[unit] = async_op, state
        if self._plan and self._plan[0] == (Gather(unit.number, False), unit):
            self._run_next_of_plan()

    def wait_for_gather(self, unit: Unit) -> None:
        while unit in self._wanted:
            if self._plan:
                self._run_next_of_plan()
            else:
                self._ask(Request(self.phase, Need.GATHER), needed=unit)
        self._last_position = self._positions[unit.number]

    def reduce(self, unit: Unit, present: int) -> None:
        unit.finish_tensor_parallel_sums()
        mine = Reduce(unit.number, present)
        while True:
            if self._plan:
                served = [self._run_next_of_plan(mine)]
            else:
                reduces = [(self._positions[unit.number], mine)]
                served = self._ask(Request(self.phase, Need.REDUCE, reduces=reduces))[1]
            if any(isinstance(each, Reduce) and each.unit == unit.number for each in served):
                return

    def reduce_leftovers(self) -> None:
        """Reduces the gradients that no hook of FSDP2 has, such as those of a first layer."""
        for number in sorted(self.units, key=lambda n: (self._positions[n], n), reverse=True):
            unit = self.units.get(number)
            # A plan may hold only some of the parameters, so one reduce is not always enough.
            while unit and unit.reduce_grads and (held := unit.held_gradients()):
                self.reduce(unit, held)

    def announce_model(self, model: str) -> None:
        """Returns when all ranks have added this model, or another that came before it."""
        self.finish_plan()
        self._ask(Request(self.phase, Need.NEW_MODEL, subject=model))

    def meet(
        self,
        need: Need,
        subject: str = "",
        models: Sequence[str] = (),
        members: frozenset[int] = frozenset(),
    ) -> Sequence[Request]:
        """Serves until this rank may issue its collective, on `members`, or may end its pass."""
        self.finish_plan()
        if need is Need.END:
            self._wanted.clear()
        while True:
            mine = Request(self.phase, need, subject=subject, models=models)
            requests, _, may_go = self._ask(mine, members=members)
            if may_go:
                return requests

    # One exchange.

    def _ask(
        self, mine: Request, needed: Unit | None = None, members: frozenset[int] = frozenset()
    ) -> tuple[Sequence[Request], list[Operation], bool]:
        """Returns all requests, the operations that ran, and whether this rank's wait is over."""
        mine = self._complete(mine, needed)
        lines = self.channel.exchange(mine.encode())
        requests = [mine] if len(lines) == 1 else [Request.decode(line) for line in lines]
        with self._in_step_with_peers():
            if new := [r.subject for r in requests if r.need is Need.NEW_MODEL]:
                self._plans.abandon_pass()
                self._add_model(min(new))
                return requests, [], False
            self._check_optimizer_steps(mine, requests)
            self._learn_positions(requests)
            if len(requests) > 1 or mine.need is Need.COLLECTIVE or mine.has_left_plan:
                self._plans.abandon_pass()
            elif mine.need is Need.END:
                self._plans.end_pass()
            elif mine.plan and (plan := self._plans.open_pass(mine.plan)):
                self._plan.extend((operation, self._unit(operation)) for operation in plan)
                return requests, [], False
            operations = choose_operations(requests)
            for operation in operations:
                self._run(operation, self._unit(operation))
            if len(requests) == 1:
                return requests, operations, True
            if any(r.need in (Need.GATHER, Need.REDUCE) for r in furthest_behind(requests)):
                return requests, operations, False
            return requests, operations, self._may_go(mine, requests, members)

    def _complete(self, request: Request, needed: Unit | None) -> Request:
        gathers = []
        for unit in self._wanted:
            position = self._positions[unit.number]
            if unit is needed and self.phase is Phase.FORWARD:
                position = max(position, self._last_position + 1)
            gathers.append((position, Gather(unit.number, unit.is_sharded_post_forward)))
        can_open = self._unopened_pass and request.need in (Need.GATHER, Need.REDUCE)
        plan = self._name_pass(gathers, request) if can_open else ""
        self._unopened_pass = ""
        return request._replace(
            gathers=gathers,
            optimizer_steps=self.optimizer_steps,
            plan=plan,
            has_left_plan=self._has_left_plan,
        )

    def _name_pass(self, gathers: Sequence[tuple[int, Gather]], first: Request) -> str:
        """Equal for passes that are likely to run the same operations. Empty if it needs no plan."""
        units = list(self.units.values())
        if self.phase.can_reduce and not all(unit.can_reduce_zeros_unnoticed for unit in units):
            return ""
        start = [operation.unit for _, operation in (*gathers, *first.reduces)]
        setup = [(unit.number, unit.reduce_grads, unit.is_sharded) for unit in units]
        digest = zlib.crc32(repr((start, setup, torch.is_grad_enabled())).encode())
        return f"{self._unopened_pass} {self.phase.name} {digest}"

    def _learn_positions(self, requests: Sequence[Request]) -> None:
        """Units start in the order of their definition, and move behind those that ran before."""
        for request in requests:
            for position, gather in request.gathers:
                self._positions[gather.unit] = max(self._positions[gather.unit], position)

    def _check_optimizer_steps(self, mine: Request, requests: Sequence[Request]) -> None:
        """A rank that stepped early would hand out new weights in its peers' backward."""
        is_reducing = any(request.phase is Phase.BACKWARD for request in requests)
        if is_reducing and len({request.optimizer_steps for request in requests}) > 1:
            self.channel.give_up(_meeting.explain_uneven_steps(self._whereabouts(mine)))

    def _may_go(self, mine: Request, requests: Sequence[Request], members: frozenset[int]) -> bool:
        everyone: Sequence[_meeting.Whereabouts] = ()
        if any(request.need is Need.COLLECTIVE for request in furthest_behind(requests)):
            everyone = self._whereabouts(mine, members)
            if ranks := _meeting.ranks_with_whole_group(everyone):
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

    # Running operations.

    @contextlib.contextmanager
    def _in_step_with_peers(self) -> Iterator[None]:
        """Peers are about to issue the same collectives, so any error here is theirs too."""
        outer, Server.busy_channel = Server.busy_channel, self.channel
        try:
            yield
        except BaseException as error:
            self._plan.clear()
            self.channel.break_down(error)
            raise
        finally:
            Server.busy_channel = outer

    def _unit(self, operation: Operation) -> Unit:
        unit = self.units.get(operation.unit)
        if unit is None:
            self.channel.give_up(
                f"rank {dist.get_rank()} has deleted a sharded model that another rank still runs. "
                "Keep a reference to it until all ranks have finished with it"
            )
        return unit

    def _run(self, operation: Operation, unit: Unit) -> None:
        self._plans.record(operation)
        if isinstance(operation, Reduce):
            before = self._contributed.get(unit.number, 0)
            self._contributed[unit.number] = before | (unit.held_gradients() & operation.present)
            if operation.present:
                unit.reduce(operation.present)
            return
        if operation.is_from_post_forward_mesh:
            self._plans.abandon_pass()  # A rank that left the plan would have no shard to give.
        if unit in self._wanted:
            unit.gather_for_use(*self._wanted.pop(unit), operation.is_from_post_forward_mesh)
            return
        context = unit.comm_ctx
        if context not in self._given and hasattr(context, "all_gather_copy_in_stream"):
            # The optimizer may still be writing the shard, and this model may not have run since.
            context.all_gather_copy_in_stream.wait_stream(unit.device_handle.current_stream())
        self._given[context] = unit.give_shard() or self._given.get(context)

    def _order_after_given_shards(self) -> None:
        """The optimizer must not write a shard that is still being read for another rank."""
        for context, event in self._given.items():
            if event is not None:
                context.device_handle.current_stream().wait_event(event)
        self._given.clear()

    # Following a plan.

    def _run_next_of_plan(self, mine: Reduce | None = None) -> Operation:
        operation, unit = self._plan.popleft()
        if isinstance(operation, Reduce):
            made = operation.present & unit.without_sharded_gradient()
            self._made_by_plan[unit] = self._made_by_plan.get(unit, 0) | made
        is_mine = operation == mine if isinstance(operation, Reduce) else unit in self._wanted
        self._has_left_plan |= not is_mine
        with self._in_step_with_peers():
            self._run(operation, unit)
        return operation

    def finish_plan(self) -> None:
        while self._plan:
            self._run_next_of_plan()

    def end_reducing(self, requests: Sequence[Request]) -> list[Unit]:
        """Sets to None what a wrong plan made of zeros alone. Returns the units that were reduced."""
        if any(request.has_left_plan for request in requests):
            mine = " ".join(f"{number}:{bits}" for number, bits in self._contributed.items())
            anywhere: dict[int, int] = {}
            for entry in " ".join(self.channel.exchange(mine)).split():
                number, bits = map(int, entry.split(":"))
                anywhere[number] = anywhere.get(number, 0) | bits
            for unit, made in self._made_by_plan.items():
                unit.clear_sharded_gradients(made & ~anywhere[unit.number])
        self._made_by_plan.clear()
        self.optimizer_steps = 0
        self.channel.waiting.round += 1
        return [unit for number in self._contributed if (unit := self.units.get(number))]
