"""Remembers the passes on which all ranks agree, so that they need not ask before each operation.

A *recording* is the list of operations that a kind of pass ran the last few times. When all ranks
open such a pass alike, each *replays* the whole list, whatever its own graph turns out to be. So a
wrong recording costs only time. Every decision here comes from facts that all ranks share.

A recording also has the places of the user's collectives, at which only their own ranks meet. They
have to, since a rank that had issued one could not serve a peer that first needed another gather.
"""

from dataclasses import dataclass, field

from flexreduce.sharded._requests import Collective, Operation

Step = Operation | Collective

_MOST_REPEATS_NEEDED = 256
_MOST_KINDS_OF_PASS = 64


@dataclass
class _History:
    operations: list[Step] = field(default_factory=list)
    repeats: int = 0
    repeats_needed: int = 2

    @property
    def can_be_replayed(self) -> bool:
        return self.repeats >= self.repeats_needed

    def restart(self) -> None:
        # A model that changes now and then should seldom pay for a wrong recording.
        if self.can_be_replayed:
            self.repeats_needed = min(2 * self.repeats_needed, _MOST_REPEATS_NEEDED)
        self.operations, self.repeats = [], 0


class Recordings:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}
        self._current: _History | None = None
        self._recorded: list[Step] = []

    def open_pass(self, name: str) -> list[Step]:
        """Returns the recording, which is empty if there is none yet."""
        if name not in self._histories and len(self._histories) == _MOST_KINDS_OF_PASS:
            del self._histories[next(iter(self._histories))]
        self._current, self._recorded = self._histories.setdefault(name, _History()), []
        return self._current.operations if self._current.can_be_replayed else []

    def record(self, operation: Step) -> None:
        if self._current:
            self._recorded.append(operation)

    @property
    def has_other_groups_than_before(self) -> bool:
        """Only this rank can know that, so it has to tell the others before the pass ends."""
        if not self._current or not self._current.repeats:
            return False
        before, now = (
            [step for step in steps if isinstance(step, Collective)]
            for steps in (self._current.operations, self._recorded)
        )
        return before != now

    def abandon_pass(self) -> None:
        """The ranks disagreed, or did something that a recording cannot hold."""
        if self._current:
            self._current.restart()
        self._current = None

    def end_pass(self) -> bool:
        """Returns whether the pass was recorded."""
        if history := self._current:
            if history.operations != self._recorded:
                history.restart()
            history.operations, history.repeats = self._recorded, history.repeats + 1
        self._current = None
        return history is not None
