"""What ``model.diagnose()`` returns."""

from dataclasses import dataclass

from flexreduce._units import duration, size


@dataclass(frozen=True)
class RankTimes:
    """One rank's mean step, in seconds. The first three leave out the time that it was blocked.

    Attributes:
        before_forward_seconds: Loading data, the optimizer, and all else outside the next two.
        forward_seconds: The forward and the loss.
        backward_seconds: The backward.
        blocked_seconds: Communicating, or waiting for other ranks.
    """

    rank: int
    host: str
    before_forward_seconds: float
    forward_seconds: float
    backward_seconds: float
    blocked_seconds: float


@dataclass(frozen=True)
class Diagnosis:
    """Where the time of recent steps went. It is equal on all ranks, and prints as a few sentences.

    A step runs from the end of one synchronising backward to the end of the next. Times and bytes
    are means over steps and ranks.

    Attributes:
        steps: How many steps were measured. With none, the other figures are zero.
        step_seconds: The sum of the next three.
        compute_seconds: A rank's own work, which includes loading data and the optimizer.
        waiting_seconds: Waiting for a slower rank.
        communication_seconds: Communication that no computation hid.
        bytes_sent: Gradient bytes that travelled in a step.
        bytes_skipped: Those that did not, because no rank had them.
        slowest_rank: The rank that the others wait for, or None if none stands out.
        slowest_host: Its host's name.
        slowest_phase: Where it loses most: "before forward", "in forward" or "in backward".
        slowest_extra_seconds: How much longer it works than the ranks that are not slow.
        nearly_as_slow: Other ranks that are slow too, as on one slow host.
        advice: The one change that would help most.
        ranks: The times of each rank.
    """

    steps: int = 0
    step_seconds: float = 0.0
    compute_seconds: float = 0.0
    waiting_seconds: float = 0.0
    communication_seconds: float = 0.0
    bytes_sent: int = 0
    bytes_skipped: int = 0
    slowest_rank: int | None = None
    slowest_host: str | None = None
    slowest_phase: str | None = None
    slowest_extra_seconds: float = 0.0
    nearly_as_slow: tuple[int, ...] = ()
    advice: str = ""
    ranks: tuple[RankTimes, ...] = ()

    def __str__(self) -> str:
        if not self.step_seconds:
            return f"No step has been measured yet. {self.advice}"
        return "\n".join([self._time(), self._slowest(), self._skipped(), self.advice])

    def _time(self) -> str:
        computing, waiting, communicating = (
            f"{seconds / self.step_seconds:.0%}"
            for seconds in (self.compute_seconds, self.waiting_seconds, self.communication_seconds)
        )
        return (
            f"Over {self.steps} recent step{'s' * (self.steps > 1)}, a step took "
            f"{duration(self.step_seconds)}: {computing} computing, {waiting} waiting for a slower "
            f"rank, and {communicating} in communication that backward did not hide."
        )

    def _slowest(self) -> str:
        if self.slowest_rank is None:
            return "No rank stands out as the slowest."
        also = ""
        if count := len(self.nearly_as_slow):
            ranks = ", ".join(map(str, self.nearly_as_slow[:8])) + ", ..." * (count > 8)
            also = f" {count} more {'is' if count == 1 else 'are'} nearly as slow ({ranks})."
        return (
            f"The others wait for rank {self.slowest_rank} on {self.slowest_host}, which takes "
            f"{duration(self.slowest_extra_seconds)} longer, and loses that time "
            f"{self.slowest_phase}.{also}"
        )

    def _skipped(self) -> str:
        if not self.bytes_skipped:
            return f"A step sent {size(self.bytes_sent)} of gradients, and skipped none."
        share = self.bytes_skipped / (self.bytes_sent + self.bytes_skipped)
        return (
            f"A step sent {size(self.bytes_sent)} of gradients, and skipped "
            f"{size(self.bytes_skipped)} ({share:.0%}) that no rank had."
        )
