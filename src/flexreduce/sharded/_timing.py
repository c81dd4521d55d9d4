"""Shows the step timers where a sharded model is held up by its communication."""

from flexreduce._build import load


class Blocked:
    """FSDP2 communicates on side streams, so what counts is where the training stream waits.

    It is a class because it is entered for every unit, and a generator would cost twice as much.
    """

    def __enter__(self) -> None:
        load().StepTimer.begin_blocked()

    def __exit__(self, *unused: object) -> None:
        load().StepTimer.end_blocked()
