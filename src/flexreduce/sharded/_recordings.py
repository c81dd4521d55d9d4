"""Remembers the passes on which all ranks agree, so that they need not ask before each operation.

A *recording* is the list of operations that a kind of pass ran the last few times. When all ranks
open such a pass alike, each *replays* the whole list, whatever its own graph turns out to be. So a
wrong recording costs only time. Every decision here comes from facts that all ranks share.
"""

from dataclasses import dataclass, field

from flexreduce.sharded._requests import Operation

_MOST_REPEATS_NEEDED = 256
_MOST_KINDS_OF_PASS = 64


@dataclass
class _History:
    operations: list[Operation] = field(default_factory=list)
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
        self._recorded: list[Operation] = []

    def open_pass(self, name: str) -> list[Operation]:
        """Returns the recording, which is empty if there is none yet."""
        if name not in self._histories and len(self._histories) == _MOST_KINDS_OF_PASS:
            del self._histories[next(iter(self._histories))]
        self._current, self._recorded = self._histories.setdefault(name, _History()), []
        return self._current.operations if self._current.can_be_replayed else []

    def record(self, operation: Operation) -> None:
        if self._current:
            self._recorded.append(operation)

    def abandon_pass(self) -> None:
        """The ranks disagreed, or did something that a recording cannot hold."""
        if self._current:
            self._current.restart()
        self._current = None

    def end_pass(self) -> None:
        if history := self._current:
            if history.operations != self._recorded:
                history.restart()
            history.operations, history.repeats = self._recorded, history.repeats + 1
        self._current = None
