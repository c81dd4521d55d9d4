"""Decides who goes on when no rank needs a gather or a reduce, and explains it if none can."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from flexreduce.sharded._requests import Need, Phase, Request, furthest_behind

WRAPPER_STEP = "a step of a FlexDDP"  # The subject of a request, in place of a collective.
_MOST_NAMED = 4
_PLACES = {
    Phase.OUTSIDE: "outside the model",
    Phase.FORWARD: "a forward",
    Phase.LOCAL_BACKWARD: "a backward that reduces no gradients",
    Phase.BACKWARD: "a backward",
    Phase.CONSTANT_BACKWARD: "a backward",
}


class Whereabouts(NamedTuple):
    """One rank's request, with its name. Only ranks that disagree pay for exchanging these."""

    rank: int
    request: Request
    group_size: int = 0  # Of the collective's group, counting only the model's ranks.
    group_digest: int = 0

    def encode(self) -> str:
        return json.dumps([self.rank, self.request.encode(), self.group_size, self.group_digest])

    @staticmethod
    def decode(line: str) -> "Whereabouts":
        rank, request, *group = json.loads(line)
        return Whereabouts(rank, Request.decode(request), *group)

    @property
    def collectives(self) -> list[tuple[str, int]]:
        return [(label, self.group_digest) for label in self.request.labels]

    def describe(self) -> str:
        request, place = self.request, _PLACES[self.request.phase]
        if request.need is Need.COLLECTIVE and request.phase is Phase.OUTSIDE:
            return f"at {request.subject or 'a collective'} {place}"
        if request.need is Need.COLLECTIVE:
            return f"at {request.subject}, during {place}"
        if request.need is Need.END:
            return f"at the end of {place}" + (" that raised" if request.subject else "")
        return place if request.phase is Phase.OUTSIDE else f"in {place}"


def ranks_whose_group_has_arrived(everyone: Sequence[Whereabouts]) -> set[int]:
    """The ranks at a collective that all the other members of its group have reached too."""
    arrived = Counter(collective for each in everyone for collective in each.collectives)
    return {
        each.rank
        for each in everyone
        if any(arrived[collective] == each.group_size for collective in each.collectives)
    }


def phases_that_may_end(requests: Sequence[Request]) -> set[Phase]:
    """For when no collective can be issued. If the result is empty, the ranks are deadlocked."""
    behind = furthest_behind(requests)
    if any(r.need is Need.COLLECTIVE and r.phase is not Phase.OUTSIDE for r in behind):
        return set()  # Its partner would come from another pass, or never.
    ending = {request.phase for request in requests if request.need is Need.END}
    ending_first = {request.phase for request in behind if request.need is Need.END}
    # A rank may have run a backward that reaches no model for a reason of its own.
    return ending_first or ending & {Phase.CONSTANT_BACKWARD}


def _list_ranks(descriptions: Sequence[tuple[int, str]]) -> str:
    ranks_by_description: dict[str, list[int]] = {}
    for rank, description in sorted(descriptions):
        ranks_by_description.setdefault(description, []).append(rank)
    parts = []
    for description, ranks in ranks_by_description.items():
        names = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED])
        more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
        parts.append(f"{names}{more} {'is' if len(ranks) == 1 else 'are'} {description}")
    return "; ".join(parts)


_SKIPPED_BACKWARD = (
    "Every rank must run the same number of backwards that reduce gradients, and then step. A rank "
    "that skips one calls model.sync_gradients(), and an extra one belongs under "
    "set_requires_gradient_sync(False)"
)


def explain_deadlock(everyone: Sequence[Whereabouts]) -> str:
    places = _list_ranks([(each.rank, each.describe()) for each in everyone])
    requests = [each.request for each in everyone]
    if any(request.subject == WRAPPER_STEP for request in requests):
        return (
            f"the ranks are out of step: {places}. {_SKIPPED_BACKWARD}. Call sync_gradients() on "
            "the sharded model before you call it on a FlexDDP"
        )
    inside = [r for r in requests if r.need is Need.COLLECTIVE and r.phase is not Phase.OUTSIDE]
    if not inside:
        return f"the ranks are out of step: {places}. {_SKIPPED_BACKWARD}"
    return (
        f"the model communicates, and its ranks ran different graphs: {places}. A module that uses "
        "tensor parallelism, SyncBatchNorm or another collective must run on all ranks of its "
        "group, in the same order. Make the choice the same on those ranks, for instance by giving "
        "them one seed and one batch. sync_gradients() cannot issue such collectives, so a rank "
        "that has nothing to learn from runs the forward, and then (0 * loss).backward()"
    )


def explain_uneven_steps(everyone: Sequence[Whereabouts]) -> str:
    places = [
        (each.rank, f"{each.describe()} after {each.request.optimizer_steps} optimizer step(s)")
        for each in everyone
    ]
    return (
        f"the ranks are out of step: since gradients were last reduced, {_list_ranks(places)}. "
        f"{_SKIPPED_BACKWARD}. No rank may step while another still runs the model"
    )
