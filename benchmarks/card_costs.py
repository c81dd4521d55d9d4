"""What a launch, a byte and a matrix product cost on one card.

    python -m benchmarks.card_costs

These are the constants of the emulator's model. Under tests/emulator/run with EMULATOR_LINK it
prints what the model makes of the same work, so the two can be compared.
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.card_workloads import WORKLOADS


def device_seconds(
    call: Callable[[], object], calls: int = 20, head_start: int = 50_000_000
) -> float:
    """In the `head_start`, which is in the card's cycles, the host enqueues all the calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(head_start)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def median_seconds(call: Callable[[], object], **how: int) -> float:
    return statistics.median(device_seconds(call, **how) for _ in range(9))


def report_launches() -> None:
    tiny = torch.ones(8)
    for title, how in [("the device", {}), ("the host", {"head_start": 0})]:
        seconds = median_seconds(tiny.neg, calls=500, **how)
        print(f"A tiny kernel, when {title} is the limit: {seconds * 1e6:.1f} µs")


def report_memory() -> None:
    first, second = torch.randn(2, 1 << 27)
    narrow = first.bfloat16()
    for title, call, moved in [
        ("A copy", partial(first.copy_, second), 2 * first.nbytes),
        ("A sum of two tensors", partial(torch.add, first, second), 3 * first.nbytes),
        ("A cast to bf16", first.bfloat16, first.nbytes + narrow.nbytes),
        ("A cast from bf16", narrow.float, first.nbytes + narrow.nbytes),
    ]:
        print(f"{title}: {moved / median_seconds(call) / 1e12:.2f} TB/s")


def report_products() -> None:
    """Each is repeated many times, since a card may slow down under a lasting load."""
    for name in ("dense", "small"):
        work = WORKLOADS[name]
        for outputs in (work.width // 4, work.width, work.hidden, work.vocabulary):
            rows = torch.randn(work.tokens, work.width, dtype=torch.bfloat16)
            weight = torch.randn(outputs, work.width, dtype=torch.bfloat16)
            operations = 2 * rows.numel() * outputs
            product = partial(torch.mm, rows, weight.T)
            rate = operations / median_seconds(product, calls=min(500, int(5e13 / operations)))
            print(f"{work.tokens} x {work.width} x {outputs} in bf16: {rate / 1e12:.0f} TFLOP/s")


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report_launches()
    report_memory()
    report_products()
