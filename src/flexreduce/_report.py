"""Puts the reducer's counts into words, by module."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from flexreduce.stats import Stats

UsageRows = Sequence[tuple[str, bool, Sequence[int]]]
_MOST_MODULES_NAMED = 20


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
        lines[_MOST_MODULES_NAMED:] = [f"  and {more} more modules, which report() lists"]
    return "\n".join(
        [
            f"no rank has had a gradient for these parameters in {rounds} rounds:",
            *lines,
            "If that is meant, freeze them or pass unused_rounds=0.",
        ]
    )


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def _table(rows: UsageRows, rounds: int) -> list[str]:
    cells = [["module", "used here", "anywhere", "marks/round", "late", "sent", "skipped"]]
    for module, parameters in _by_module(rows).items():
        columns = list(zip(*(usage for _, usage in parameters), strict=True))
        most, total = Usage(*map(max, columns)), Usage(*map(sum, columns))
        cells.append(
            [
                module,
                f"{most.used_here / rounds:.0%}",
                f"{most.used_anywhere / rounds:.0%}",
                f"{most.marks / rounds:.2f}",
                str(total.late),
                _size(total.bytes_sent),
                _size(total.bytes_skipped),
            ]
        )
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]


def describe_rounds(rows: UsageRows, stats: Stats, rank: int) -> str:
    if stats.rounds == 0:
        return f"flexreduce on rank {rank}: no round has run yet"
    total = stats.total
    overlap = f"off in the last round, because {stats.overlap_off}" if stats.overlap_off else "on"
    return "\n".join(
        [
            f"flexreduce on rank {rank}: {stats.rounds} rounds, transport {stats.transport}, "
            f"{stats.kernels} kernels",
            *_table(rows, stats.rounds),
            f"Sent {_size(total.bytes_sent)}, skipped {_size(total.bytes_skipped)}, repaired "
            f"{_size(total.bytes_repaired)}.",
            f"Backward waited {1000 * total.wait_seconds / stats.rounds:.2f} ms a round for other "
            "ranks.",
            f"{total.buckets_launched_early} of {total.buckets_launched} buckets left during "
            f"backward. Overlap is {overlap}.",
        ]
    )
