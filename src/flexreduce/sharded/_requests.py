"""What a rank asks of its peers, and what all ranks do about it. Nothing here touches a tensor.

A rank that cannot go on alone posts a `Request` on the host channel. Every rank receives the same
set of requests, derives the same `Operation`s from it, and runs them, whether it asked for them or
not. A rank whose request was not served posts it again.

Ranks that are further behind are served first, so that a unit travels once per pass although ranks
reach it at different times. A unit's *position* says how far into a forward it runs.
"""

import functools
import json
import operator
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """Where a rank is. Each phase but the first is a *pass*, which ranks end together."""

    OUTSIDE = 0
    FORWARD = 1
    LOCAL_BACKWARD = 2  # It reduces nothing: `autograd.grad`, or gradient sync is off.
    BACKWARD = 3
    CONSTANT_BACKWARD = 4  # It has reached no model, and stands in for a backward that would.

    @property
    def can_reduce(self) -> bool:
        """Elsewhere a `zero_grad()` may yet come, and erase this rank's shard of the mean."""
        return self >= Phase.BACKWARD

    @property
    def runs_backwards(self) -> bool:
        return self >= Phase.LOCAL_BACKWARD


class Need(IntEnum):
    """What a rank is waiting for."""

    NEW_MODEL = 0  # To run a model that has not run before.
    GATHER = 1
    REDUCE = 2
    COLLECTIVE = 3  # To issue a collective that is not FSDP2's.
    END = 4  # To leave its pass, and so to stop serving.
    OVERLAP = 5  # To hear whether a FlexDDP may launch buckets during backward. It asks only once.


class Gather(NamedTuple):
    unit: int
    is_from_post_forward_mesh: bool  # The smaller mesh of an integer `reshard_after_forward`.


class Reduce(NamedTuple):
    unit: int
    present: int  # One bit for each of the unit's parameters that has a gradient.
    all_reduces: bool = True  # As `set_requires_all_reduce` has it.


Operation = Gather | Reduce


class Collective(NamedTuple):
    """The place of one of the user's collectives in a recording."""

    members: frozenset[int]  # Those of the model's ranks that take part with this one.


class Request(NamedTuple):
    phase: Phase
    need: Need
    # Each operation comes after its position. The gathers include those that are prefetches.
    gathers: Sequence[tuple[int, Gather]] = ()
    reduces: Sequence[tuple[int, Reduce]] = ()
    subject: str = ""  # The new model, the collective, or the rank whose backward raised.
    labels: Sequence[str] = ()  # Ranks are at the same collective if they have one in common.
    models: Sequence[str] = ()  # Those that the backward has reached, or outside a pass all.
    gathered: Sequence[int] = ()  # The units that a rank outside a pass holds unsharded.
    optimizer_steps: int = 0  # Since the last backward that reduced.
    pass_name: str = ""  # In the first request of a pass that could be replayed.
    has_departed: bool = False  # From the operations or groups that were recorded for this pass.
    # With symmetric memory, this makes requests differ if the ranks used units in other orders.
    use_digest: int = 0
    can_be_recorded: bool = False  # For a collective.
    has_run_out: bool = False  # Of micro-batches, in a loop of `accumulate`.

    @property
    def operations(self) -> list[Operation]:
        return [*(gather for _, gather in self.gathers), *(reduce for _, reduce in self.reduces)]

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    def decode(line: str) -> "Request":
        phase, need, gathers, reduces, *rest = json.loads(line)
        return Request(
            Phase(phase),
            Need(need),
            [(position, Gather(*gather)) for position, gather in gathers],
            [(position, Reduce(*reduce)) for position, reduce in reduces],
            *rest,
        )


def _order(phase: Phase, position: int, unit: int) -> tuple[bool, int, int]:
    return (True, -position, -unit) if phase.runs_backwards else (False, position, unit)


def furthest_behind(requests: Sequence[Request]) -> Sequence[Request]:
    """The requests that may be served now. No gradient is reduced until all ranks are ready to."""
    return [request for request in requests if not request.phase.can_reduce] or requests


def choose_operations(requests: Sequence[Request]) -> list[Operation]:
    """`requests` holds each distinct request once, so it has one if all ranks agree."""
    if len(requests) == 1:
        return requests[0].operations
    waiting = [r for r in furthest_behind(requests) if r.need in (Need.GATHER, Need.REDUCE)]
    gathers = [(_order(r.phase, at, g.unit), g.unit) for r in waiting for at, g in r.gathers]
    reduces = [(_order(r.phase, at, g.unit), g.unit) for r in waiting for at, g in r.reduces]
    operations: list[Operation] = []
    # The gather comes first, as in FSDP2, since the reduce has to wait for the unit's backward.
    if gathers:
        unit = min(gathers)[1]
        # Only a rank that ran the unit's forward holds a shard on the smaller mesh.
        is_small = all(any(g == (unit, True) for _, g in r.gathers) for r in requests)
        operations.append(Gather(unit, is_small))
    # A rank that has yet to gather this unit, or one before it, may soon have gradients to add.
    if reduces and not (gathers and min(gathers) <= min(reduces)):
        unit = min(reduces)[1]
        asked = [each for request in waiting for _, each in request.reduces if each.unit == unit]
        present = functools.reduce(operator.or_, (each.present for each in asked))
        # An all-reduce that comes earlier than a rank has asked for changes no sum.
        operations.append(Reduce(unit, present, any(each.all_reduces for each in asked)))
    return operations
