"""Puts the reducer's counts into rows and words, by module."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from flexreduce._units import size
from flexreduce.stats import ModuleUsage, Stats

UsageRows = Sequence[tuple[str, bool, Sequence[int]]]
_MOST_MODULES_NAMED = 20
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # A whole part of a module's name.


class Usage(NamedTuple):
    used_here: int
    used_anywhere: int
    marks: int
    late: int
    bytes_sent: int
    bytes_skipped: int


def _by_module(rows: UsageRows) -> dict[str, list[tuple[str, Usage]]]:
    """Frozen parameters are left out, unless they have been used."""
    modules = defaultdict(list)
    for name, requires_grad, counts in rows:
        module, _, key = name.rpartition(".")
        if requires_grad or any(counts[:2]):
            modules[module or "(root)"].append((key, Usage(*counts)))
    return modules


def describe_unused(rows: UsageRows, rounds: int) -> str | None:
    lines = []
    for module, parameters in _by_module(rows).items():
        if keys := [key for key, usage in parameters if not usage.used_anywhere]:
            lines.append(f"  {module}: {', '.join(keys)}")
    if not lines:
        return None
    if (more := len(lines) - _MOST_MODULES_NAMED) > 0:
        lines[_MOST_MODULES_NAMED:] = [
            f"  and {more} more modules, which report(max_rows=None) lists"
        ]
    return "\n".join(
        [
            f"no rank has had a gradient for these parameters in {rounds} rounds:",
            *lines,
            "If that is meant, freeze them or pass unused_rounds=0.",
        ]
    )


def _row_of(module: str, parameters: Sequence[tuple[str, Usage]], rounds: int) -> ModuleUsage:
    columns = list(zip(*(usage for _, usage in parameters), strict=True))
    most, total = Usage(*map(max, columns)), Usage(*map(sum, columns))
    return ModuleUsage(
        module,
        used_here=most.used_here / rounds,
        used_anywhere=most.used_anywhere / rounds,
        marks_per_round=most.marks / rounds,
        late_gradients=total.late,
        bytes_sent=total.bytes_sent,
        bytes_skipped=total.bytes_skipped,
    )


def _merged(name: str, rows: Sequence[ModuleUsage]) -> ModuleUsage:
    return ModuleUsage(
        rows[0].module if len(rows) == 1 else name,
        used_here=fmean(row.used_here for row in rows),
        used_anywhere=fmean(row.used_anywhere for row in rows),
        marks_per_round=fmean(row.marks_per_round for row in rows),
        late_gradients=sum(row.late_gradients for row in rows),
        bytes_sent=sum(row.bytes_sent for row in rows),
        bytes_skipped=sum(row.bytes_skipped for row in rows),
    )


_Groups = dict[str, list[ModuleUsage]]


def _grouped(rows: Sequence[ModuleUsage], depth: int, rename: Callable[[str], str]) -> _Groups:
    groups = defaultdict(list)
    for row in rows:
        groups[rename(".".join(row.module.split(".")[:depth]))].append(row)
    return groups


def _ways_to_roll_up(rows: Sequence[ModuleUsage]) -> Iterator[_Groups]:
    """Names are cut at each depth, with numbered modules kept apart and with them merged."""
    for depth in range(1, 2 + max(row.module.count(".") for row in rows)):
        yield _grouped(rows, depth, str)
        yield _grouped(rows, depth, lambda name: _NUMBER.sub("*", name))


def module_rows(usage: UsageRows, rounds: int, max_rows: int | None) -> list[ModuleUsage]:
    """With too many modules, it returns the most detailed roll-up that fits."""
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"max_rows must be positive, or None for every module: {max_rows}")
    rows = [_row_of(module, each, rounds) for module, each in _by_module(usage).items()]
    if max_rows is None or len(rows) <= max_rows:
        return rows
    ways = list(_ways_to_roll_up(rows))
    fitting = [way for way in ways if len(way) <= max_rows]
    groups = max(fitting, key=len) if fitting else min(ways, key=len)
    if not fitting:  # The largest keep their rows.
        names = sorted(groups, key=lambda name: -_merged(name, groups[name]).bytes_sent)
        others = names[max_rows - 1 :]
        groups[f"({len(others)} others)"] = [row for name in others for row in groups.pop(name)]
    return [_merged(name, members) for name, members in groups.items()]


def _table(rows: Sequence[ModuleUsage]) -> list[str]:
    cells = [["module", "used here", "anywhere", "marks/round", "late", "sent", "skipped"]]
    cells += [
        [
            row.module,
            f"{row.used_here:.0%}",
            f"{row.used_anywhere:.0%}",
            f"{row.marks_per_round:.2f}",
            str(row.late_gradients),
            size(row.bytes_sent),
            size(row.bytes_skipped),
        ]
        for row in rows
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]


def describe_rounds(usage: UsageRows, stats: Stats, rank: int, max_rows: int | None) -> str:
    rows = module_rows(usage, stats.rounds, max_rows)
    if stats.rounds == 0:
        return f"flexreduce on rank {rank}: no round has run yet"
    total, modules = stats.total, module_rows(usage, stats.rounds, None)
    overlap = f"off in the last round, because {stats.overlap_off}" if stats.overlap_off else "on"
    unused = sum(not module.used_anywhere for module in modules)
    rolled_up = (
        f"{len(modules)} modules are rolled up here, of which {unused} were never used. "
        "report(max_rows=None) lists each."
    )
    return "\n".join(
        [
            f"flexreduce on rank {rank}: {stats.rounds} rounds, transport {stats.transport}, "
            f"{stats.kernels} kernels",
            *_table(rows),
            *([rolled_up] if len(rows) < len(modules) else []),
            f"Sent {size(total.bytes_sent)}, skipped {size(total.bytes_skipped)}, repaired "
            f"{size(total.bytes_repaired)}.",
            f"Backward waited {1000 * total.wait_seconds / stats.rounds:.2f} ms a round for other "
            "ranks, counting any broadcast of buffers.",
            f"{total.buckets_launched_early} of {total.buckets_launched} buckets left with some of "
            f"backward still to hide them. Overlap is {overlap}.",
        ]
    )
