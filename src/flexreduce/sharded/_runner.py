"""Runs the operations that all ranks have agreed on, one by one or as a whole recording."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from flexreduce._build import load
from flexreduce._torch.fsdp_unit import GatherOptions, Unit
from flexreduce._torch.selective_checkpoints import HiddenFromCheckpoints
from flexreduce.sharded._channel import MeshChannel, ranks_of
from flexreduce.sharded._lookahead import Lookahead
from flexreduce.sharded._recordings import Recordings, Step
from flexreduce.sharded._requests import Collective, Gather, Operation, Reduce

_Result = TypeVar("_Result")
_PASSES_BY = "no collective"
GRADIENTS_LINE = "gradients"


class Blocked:
    """Tells the step timer that the training stream waits. FSDP2 communicates on other streams.

    It is a class because it is entered for every unit, and a generator would cost twice as much.
    """

    def __enter__(self) -> None:
        load().StepTimer.begin_blocked()

    def __exit__(self, *unused: object) -> None:
        load().StepTimer.end_blocked()


class _AtWork(threading.local):
    # The channel of the runner that is at work on this thread. Its collectives need no request.
    channel: MeshChannel | None = None


AT_WORK = _AtWork()


class Runner:
    def __init__(self, channel: MeshChannel) -> None:
        self.recordings = Recordings()
        self.lookahead = Lookahead()
        self.wanted: dict[Unit, GatherOptions] = {}  # The gathers that this rank has a use for.
        self.has_departed = False  # From the recording that this pass replays.
        # The unit whose reduce this rank is waiting for, or the user's collective.
        self.awaited: Unit | Collective | None = None
        # By unit number: the gradients that have travelled in this pass, and those to which this
        # rank has added something.
        self.reduced: dict[int, int] = defaultdict(int)
        self.contributed: dict[int, int] = defaultdict(int)
        self._channel = channel
        self._to_replay: deque[tuple[Step, Unit | None]] = deque()  # The rest of that recording.
        # By unit number, if only some ranks reduce the unit together: the first of those.
        self.sub_meshes: dict[int, int] = {}
        self._made_by_replay: dict[Unit, int] = defaultdict(int)  # Gradients that had been None.
        # By FSDP2's communication context: the end of the last gather that ran for other ranks.
        self._given: dict[Any, torch.Event | None] = {}

    def add_unit(self, unit: Unit) -> None:
        if (ranks := ranks_of(unit.mesh_info.mesh)) != self._channel.ranks:
            self.sub_meshes[unit.number] = min(ranks)

    def in_step_with_peers(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Peers are about to issue the same collectives, so an error here is theirs too."""
        outer, AT_WORK.channel = AT_WORK.channel, self._channel
        self._channel.begin_tracking()
        try:
            with Blocked(), HiddenFromCheckpoints():
                return action(*arguments)
        except BaseException as error:
            self._to_replay.clear()
            self._channel.check_not_aborted()
            self._channel.break_down(error)
            raise
        finally:
            AT_WORK.channel = outer

    def run(self, operation: Operation, unit: Unit, is_for_all_ranks: bool = True) -> None:
        self.recordings.record(operation)
        if isinstance(operation, Reduce):
            with unit.gradients_withheld() if self._withholds(unit) else contextlib.nullcontext():
                return self._reduce(operation, unit)
        if operation.is_from_post_forward_mesh:
            # A rank that left the recording would have no shard to give.
            self.recordings.abandon_pass()
        if unit in self.wanted:
            options = self.wanted.pop(unit)
            unit.gather_for_use(options, operation.is_from_post_forward_mesh, is_for_all_ranks)
            return
        context = unit.comm_ctx
        if context not in self._given:
            # The optimizer may still be writing the shard, since this model may not have run here.
            context.all_gather_copy_in_stream.wait_stream(unit.device_handle.current_stream())
        self._given[context] = unit.give_shard() or self._given.get(context)

    def _withholds(self, unit: Unit) -> bool:
        """The user's code may yet change a gradient, as a hook does under tensor parallelism.

        This rank then asks for a second reduce, so not if that would run the shards' hooks twice.
        """
        may_change = unit.is_in_backward or isinstance(self.awaited, Collective)
        is_for_peers = self.awaited is not unit and unit.has_been_gathered
        return may_change and is_for_peers and not unit.has_shard_hooks

    def _reduce(self, operation: Reduce, unit: Unit) -> None:
        self.contributed[unit.number] |= unit.held_gradients() & operation.present
        self.reduced[unit.number] |= operation.present
        if operation.present:
            extra_buffers = self.lookahead.extra_reduce_buffers(unit)
            unit.reduce(operation.present, operation.all_reduces, extra_buffers)

    def leave_pass(self) -> None:
        self.lookahead.free_gather_buffers()
        self.finish_replay()
        # The optimizer must not write a shard that is still being read for another rank.
        for context, event in self._given.items():
            if event is not None:
                context.device_handle.current_stream().wait_event(event)
        self.has_departed = False
        for each in self.wanted, self.reduced, self.contributed, self._made_by_replay, self._given:
            each.clear()
        self._channel.end_tracking()

    @property
    def is_replaying(self) -> bool:
        return bool(self._to_replay)

    def begin_replay(self, recording: Iterable[tuple[Step, Unit | None]]) -> None:
        self._to_replay.extend(recording)

    def prefetch_if_recorded(self, unit: Unit) -> None:
        if (
            self._to_replay
            and self._to_replay[0][1] is unit
            and isinstance(self._to_replay[0][0], Gather)
        ):
            self.replay_next()

    def replay_next(self, mine: Reduce | None = None) -> Step:
        operation, unit = self._to_replay.popleft()
        if isinstance(operation, Collective):
            self._meet_members(operation, _PASSES_BY)
            self.has_departed = True
            return operation
        assert unit is not None
        if isinstance(operation, Reduce):
            self._made_by_replay[unit] |= operation.present & unit.without_sharded_gradient()
        is_mine = operation == mine if isinstance(operation, Reduce) else unit in self.wanted
        self.has_departed |= not is_mine
        self.in_step_with_peers(self.run, operation, unit)
        return operation

    def replay_up_to(self, collective: Collective, label: str) -> bool:
        """Returns whether all its members are about to issue it. If not, the recording is over."""
        while self._to_replay:
            if self._to_replay[0][0] != collective:
                self.replay_next()
                continue
            self._to_replay.popleft()
            if self._meet_members(collective, label):
                return True
            self.has_departed = True
        return False

    def _meet_members(self, collective: Collective, label: str) -> bool:
        self.recordings.record(collective)
        return len(self.in_step_with_peers(self._channel.exchange, label, collective.members)) == 1

    def finish_replay(self) -> None:
        while self._to_replay:
            self.replay_next()

    # On each sub-mesh, a unit's number stands for other experts. So the gradients that a rank has
    # count only there.

    def gradients_line(self, number: int, bits: int) -> str:
        return f"{GRADIENTS_LINE} {number} {self.sub_meshes.get(number)} {bits}"

    def gradients_on_own_meshes(self, heard: Sequence[str]) -> dict[int, int]:
        """By unit number: those that any rank which reduces it with this one has told of."""
        merged: dict[int, int] = defaultdict(int)
        for line in heard:
            if line.startswith(GRADIENTS_LINE):
                _, number, sub_mesh, bits = line.split()
                if sub_mesh == str(self.sub_meshes.get(int(number))):
                    merged[int(number)] |= int(bits)
        return merged

    def clear_gradients_that_no_rank_had(self) -> None:
        """An exchange. A wrong recording may have reduced nothing but zeros for some parameters."""
        mine = "\n".join(self.gradients_line(*each) for each in self.contributed.items())
        anywhere = self.gradients_on_own_meshes(self._channel.exchange(mine))
        for unit, made in self._made_by_replay.items():
            unit.clear_sharded_gradients(made & ~anywhere[unit.number])
