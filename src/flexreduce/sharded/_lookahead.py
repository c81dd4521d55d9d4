"""Gives ranks that run different graphs more buffers, so that they need not move in step.

FSDP2 starts a gather only when the buffer of the last but one is free, and fills a reduce's buffer
only when the last reduce is over. A collective waits for all ranks, so each rank would wait at
every unit for whichever rank runs it. With more buffers, a rank goes on with its own units.

Only units that stay gathered after forward get them. A user who reshards wants the least memory.
"""

from collections import deque
from typing import Any

from flexreduce._torch.fsdp_unit import Unit

# More than these gained nothing in benchmarks/step_time.py.
_EXTRA_GATHER_BUFFERS = 4
_EXTRA_REDUCE_BUFFERS = 8
_STEPS_REMEMBERED = 2


class Lookahead:
    def __init__(self) -> None:
        self._steps_left = 0
        # FSDP2's communication context, and a gather's buffer with the event of its last use.
        self._gathers: deque[tuple[Any, Any]] = deque()

    def note_different_requests(self) -> None:
        self._steps_left = _STEPS_REMEMBERED

    def end_step(self) -> None:
        self._steps_left = max(self._steps_left - 1, 0)

    def _applies_to(self, unit: Unit) -> bool:
        # On a CPU each collective has ended before the next one begins.
        return (
            self._steps_left > 0 and unit.stays_gathered_after_forward and unit.device.type != "cpu"
        )

    def extra_reduce_buffers(self, unit: Unit) -> int:
        """Backward frees each gathered unit that it passes, which leaves room for these."""
        return _EXTRA_REDUCE_BUFFERS if self._applies_to(unit) else 0

    def keep_gather_buffer(self, unit: Unit) -> None:
        """Takes the last gather's buffer from FSDP2, which is about to wait for it and free it."""
        context = unit.comm_ctx
        if self._applies_to(unit) and context.all_gather_state:
            self._gathers.append((context, context.all_gather_state))
            context.all_gather_state = None
            self.free_gather_buffers(keep=_EXTRA_GATHER_BUFFERS)

    def free_gather_buffers(self, keep: int = 0) -> None:
        while len(self._gathers) > keep:
            context, state = self._gathers.popleft()
            context.all_gather_copy_in_stream.wait_event(state.event)
            context.all_gather_stream.wait_event(state.event)
