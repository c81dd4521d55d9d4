"""A FlexDDP's part in a step: one round, in the last backward or after the loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from flexreduce.ddp import FlexDDP
from flexreduce.errors import SyncError

ACCUMULATE_CALL = "the start or the end of accumulate()"  # For the message about a stall.


class ReplicatedPart:
    ranks_for_each_batch = 1

    def __init__(self, wrapper: FlexDDP) -> None:
        self._wrapper = wrapper
        self._reducer, self._core = wrapper.reducer, wrapper.reducer.core

    @property
    def reductions(self) -> int:
        return int(self._core.rounds_opened)

    def open(self, line: str) -> Sequence[str]:
        reducer = self._reducer
        if reducer.join_loop or reducer.is_accumulating:
            raise SyncError(
                f"accumulate() was called inside {'Join' if reducer.join_loop else 'its own loop'} "
                f"on rank {reducer.rank}. Use one loop for each step, and give a rank that has run "
                "out of inputs no micro-batches"
            )
        reducer.connect()
        # No forward in the loop does this, since ranks have different numbers of them.
        if self._core.buffers.are_due or (
            reducer.buffers.has_hook() and self._wrapper.broadcast_buffers
        ):
            self._wrapper._sync_buffers()
        return self.exchange(line)

    def exchange(self, line: str) -> Sequence[str]:
        self._core.serve_shards_until_all_have_come()
        return self._reducer.exchange(line, ACCUMULATE_CALL)

    @contextmanager
    def dividing_by(self, total_weight: float) -> Iterator[None]:
        self._total_weight, self._rounds_before = total_weight, self._core.rounds_opened
        self._reducer.parameters.prepare_for_sync_gradients()
        self._core.begin_step(total_weight or None)
        self._reducer.is_accumulating = True
        try:
            yield
        finally:
            self._reducer.is_accumulating = False
            self._core.end_step()

    def before_last_micro_batch(self) -> None:
        if self._total_weight:
            self._core.allow_round()

    @property
    def has_run_backward(self) -> bool:
        has_had_round = self._core.rounds_opened > self._rounds_before
        return self.has_undivided_gradients or (
            has_had_round and not self._core.take_round_of_constant_loss()
        )

    def finish(self, failure: str) -> None:
        if self._total_weight and self._core.rounds_opened == self._rounds_before:
            self._reducer.run_round(failure or None)

    @property
    def has_undivided_gradients(self) -> bool:
        return bool(self._core.has_local_gradients)

    def add_remaining_gradients(self) -> None:
        self._reducer.run_round()
