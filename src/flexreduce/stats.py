"""What ``FlexDDP.stats()`` and ``FlexDDP.report_rows()`` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoundStats:
    """One round, which is one synchronising backward, or the sum of several. All are this rank's.

    Attributes:
        bytes_sent: Gradient bytes that travelled in buckets, as embedding rows, or as sparse
            tensors. Broadcast bytes count in full, although they cost the network half as much.
        bytes_skipped: Bucket bytes that were not sent, because no rank had that gradient or looked
            up those rows.
        bytes_repaired: Bytes reduced after the buckets, for late or unplanned gradients.
        buckets_launched: Buckets in which something travelled.
        buckets_launched_early: Those of them that left while gradients were still to be computed.
        late_gradients: Gradients of this rank that missed their bucket.
        host_messages: Small exchanges between the ranks' hosts.
        wait_seconds: Time that the host spent waiting for other ranks, in the round and in the
            broadcast of buffers before it. A GPU's own waits show only in ``diagnose()``.
    """

    bytes_sent: int
    bytes_skipped: int
    bytes_repaired: int
    buckets_launched: int
    buckets_launched_early: int
    late_gradients: int
    host_messages: int
    wait_seconds: float


@dataclass(frozen=True)
class Stats:
    """A wrapper's rounds so far.

    Attributes:
        rounds: How many have succeeded.
        last: The latest of them.
        total: Their sum.
        transport: "process_group", "shared_memory" or "comm_hook".
        kernels: What packs the buckets: "cuda", "aten", "avx2" or "portable".
        overlap_off: Why the last round held its buckets until the end of backward, and what to
            do about it, or None.
    """

    rounds: int
    last: RoundStats
    total: RoundStats
    transport: str
    kernels: str
    overlap_off: str | None


@dataclass(frozen=True)
class ModuleUsage:
    """A row of ``FlexDDP.report()``, over all rounds so far.

    In a row that stands for several modules, the first three figures are means over those.

    Attributes:
        module: Its name in the model. A ``*`` stands for any number.
        used_here: The share of rounds in which this rank had a gradient for it.
        used_anywhere: The share in which any rank had.
        marks_per_round: How often autograd added to its gradient, under ``no_sync`` too.
        late_gradients: How many of its gradients missed their bucket.
        bytes_sent: Its gradients' bytes that travelled, in buckets or afterwards, unless sparse.
        bytes_skipped: Those that did not, because no rank had them.
    """

    module: str
    used_here: float
    used_anywhere: float
    marks_per_round: float
    late_gradients: int
    bytes_sent: int
    bytes_skipped: int
