"""Calculates a step's communication on 8 to 1,024 GPUs. It measures nothing.

    python -m benchmarks.projection

The bytes follow FlexDDP's rules for what is sent, and can be compared with the counts of
`benchmarks.wire_bytes`. The times follow from those bytes and the network that is described below.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

BYTES_PER_SECOND = 100e9 / 8  # For each GPU, in each direction.
HOP_SECONDS = 5e-6
HOST_HOP_SECONDS = 50e-6
BUCKET_BYTES = 25 * 2**20
BLOCK_BYTES = 4 * 12 * 1024**2  # A transformer block of width 1,024, in fp32.
MOST_ROWS = 0.6  # As in csrc/schedule/tables.cpp.
RANKS = [8, 16, 64, 1024]


@dataclass(frozen=True)
class Traffic:
    """The gradient bytes of an average step."""

    whole_model: float
    summed: float
    broadcast: float = 0


def blocks(always: int, optional: int, chance: float, choices: int) -> Traffic:
    """Each optional block runs with this chance, in each of some independent choices."""
    no_holder = (1 - chance) ** choices
    one_holder = choices * chance * (1 - chance) ** (choices - 1) if choices > 1 else 0
    return Traffic(
        (always + optional) * BLOCK_BYTES,
        (always + optional * (1 - no_holder - one_holder)) * BLOCK_BYTES,
        optional * one_holder * BLOCK_BYTES,
    )


def bert_base(ranks: int) -> Traffic:
    """Each rank draws 4,096 words by Zipf's law."""
    words, whole_model = 30_522, 438e6
    table = 4 * 768 * words
    total = sum(1 / word for word in range(1, words + 1))
    unread = sum((1 - 1 / word / total) ** (4096 * ranks) for word in range(1, words + 1)) / words
    does_pay = 1 - unread <= MOST_ROWS and unread * table >= BUCKET_BYTES
    return Traffic(whole_model, whole_model - unread * table * does_pay)


def all_reduce_seconds(size: float, ranks: int) -> float:
    """It has a ring's bytes and a tree's hops."""
    latency = size / BUCKET_BYTES * 2 * math.log2(ranks) * HOP_SECONDS
    return latency + 2 * (ranks - 1) / ranks * size / BYTES_PER_SECOND


def broadcast_seconds(size: float, ranks: int) -> float:
    """It passes through every rank in turn."""
    return size / BUCKET_BYTES * (ranks - 1) * HOP_SECONDS + size / BYTES_PER_SECOND


def cell(traffic: Traffic, ranks: int) -> str:
    share = (traffic.summed + traffic.broadcast / 2) / traffic.whole_model
    native = all_reduce_seconds(traffic.whole_model, ranks)
    ours = all_reduce_seconds(traffic.summed, ranks) + broadcast_seconds(traffic.broadcast, ranks)
    ours += math.log2(ranks) * HOST_HOP_SECONDS  # The close message.
    return f"{share:.2f}, {1000 * ours:.0f} against {1000 * native:.0f} ms"


WORKLOADS: dict[str, Callable[[int], Traffic]] = {
    "Dense, 8 blocks": partial(blocks, 8, 0, 0),
    "LayerDrop 50%, same on all ranks": lambda _: blocks(0, 8, 0.5, choices=1),
    "LayerDrop 50%, per rank": partial(blocks, 0, 8, 0.5),
    "Trunk and 12 task blocks": partial(blocks, 1, 12, 1 / 12),
    "BERT-base": bert_base,
}

if __name__ == "__main__":
    print("| Workload |", " | ".join(f"{ranks:,} GPUs" for ranks in RANKS), "|")
    print("|---" * (1 + len(RANKS)) + "|")
    for title, traffic in WORKLOADS.items():
        print(f"| {title} |", " | ".join(cell(traffic(ranks), ranks) for ranks in RANKS), "|")
