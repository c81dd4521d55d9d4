"""Checks the ranks' experts against each other, and numbers them. Nothing here touches a tensor.

csrc/schedule/experts.h defines a *partition*, and says why all ranks need the same indices.
"""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from flexreduce.errors import SyncError

Ranks = tuple[int, ...]  # Of one group, as the whole job numbers them.


class Entry(NamedTuple):
    """One parameter or buffer of an expert."""

    name: str
    form: str  # Replicas must agree on this and on the name.
    # The rest is for a parameter that the reducer looks after. `kind` is its dtype and device type.
    kind: str = ""
    others_before: int = 0  # How many parameters that are no experts come before it.
    elements: int = 0
    has_slot: bool = False


class Place(NamedTuple):
    """Where an expert goes among the indices. Experts of different groups share one."""

    others_before: int
    partition: int
    kind: str
    ordinal: int


def exchange_experts(
    exchange: Callable[[str], str],
    rank: int,
    mine: Mapping[Ranks, Sequence[Entry]],
    complaint: str,
) -> dict[Ranks, list[Entry]]:
    """Returns the experts of every group. If any rank's are wrong, it raises on all of them.

    `exchange` gives the union of the ranks' lines, so a group's experts travel only once.
    """
    lines = [json.dumps({"ranks": ranks, "entries": entries}) for ranks, entries in mine.items()]
    digests = [zlib.crc32(line.encode()) for line in lines]
    lines.append(json.dumps([rank, complaint, digests]))
    groups, reports = {}, []
    for line in exchange("".join(f"{line}\n" for line in lines)).splitlines():
        if isinstance(heard := json.loads(line), dict):
            entries = [Entry(*entry) for entry in heard["entries"]]
            groups[zlib.crc32(line.encode())] = tuple(heard["ranks"]), entries
        else:
            reports.append(heard)
    reports.sort()
    if complaint := next((complaint for _, complaint, _ in reports if complaint), ""):
        raise SyncError(complaint)
    held = {rank: dict(map(groups.__getitem__, digests)) for rank, _, digests in reports}
    agreed: dict[Ranks, list[Entry]] = {}
    for rank, own in held.items():
        for ranks in sorted(own.keys() - agreed.keys()):
            _check_replicas(rank, ranks, held)
            agreed[ranks] = own[ranks]
    return agreed


def _check_replicas(
    rank: int, ranks: Ranks, held: Mapping[int, Mapping[Ranks, list[Entry]]]
) -> None:
    entries = held[rank][ranks]
    claim = f"expert_groups on rank {rank} gives {entries[0].name!r} the group {list(ranks)}"
    cure = "The groups must split the wrapper's ranks into those that hold the same experts"
    for other in ranks:
        if other not in held:
            raise SyncError(f"{claim}, but rank {other} is not in the wrapper's group. {cure}")
        if ranks not in held[other]:
            raise SyncError(f"{claim}, but on rank {other} nothing has that group. {cure}")
        if held[other][ranks] is entries:
            continue
        for pair in zip_longest(entries, held[other][ranks]):
            ours, theirs = (f"{each.name!r} ({each.form})" if each else "nothing" for each in pair)
            if ours != theirs:
                raise SyncError(
                    f"in the expert group {list(ranks)}, rank {rank} has {ours} where rank {other} "
                    f"has {theirs}. Pass the group of the ranks that hold the same experts, and "
                    "not the one in which tokens travel"
                )


def into_partitions(experts: Mapping[Ranks, Sequence[Entry]]) -> list[list[Ranks]]:
    """Groups that share no rank go together, so that their buckets travel at the same time."""
    partitions: list[tuple[set[int], list[Ranks]]] = []
    for ranks in sorted(experts, key=lambda ranks: (experts[ranks][0].others_before, ranks)):
        if not any(taken.isdisjoint(ranks) for taken, _ in partitions):
            partitions.append((set(), []))
        taken, groups = next(each for each in partitions if each[0].isdisjoint(ranks))
        taken.update(ranks)
        groups.append(ranks)
    return [groups for _, groups in partitions]


def find_places(
    experts: Mapping[Ranks, Sequence[Entry]], partitions: Sequence[Sequence[Ranks]]
) -> dict[Place, dict[Ranks, Entry]]:
    places: dict[Place, dict[Ranks, Entry]] = {}
    for partition, groups in enumerate(partitions, start=1):
        for ranks in groups:
            seen: Counter[tuple[int, str]] = Counter()
            for entry in (each for each in experts[ranks] if each.kind):
                run = entry.others_before, entry.kind
                place = Place(entry.others_before, partition, entry.kind, seen[run])
                places.setdefault(place, {})[ranks] = entry
                seen[run] += 1
    return places
