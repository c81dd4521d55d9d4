import gc
import os
from pathlib import Path

import pytest
import torch

from support import cases
from support.oracle import Subject
from support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("transport")
STEPS = int(os.environ.get("SOAK_STEPS", "10000"))
# torch's flight recorder grows by 2.5 MB until it holds 2,000 collectives, which takes 300 steps.
WARM_UP_STEPS = 500


def resources():
    gc.collect()
    mappings = Path("/proc/self/maps").read_text()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": mappings.count("/dev/shm"),
    }


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def test_wrapping_and_deleting_leaks_nothing():
    def body(rank, world):
        def after_cycles(count):
            for _ in range(count):
                Subject(rank, world).check_steps(2, cases.reentrant_layerdrop.step)
            return resources()

        assert after_cycles(2) == after_cycles(100)

    run_ranks(body)


@pytest.mark.soak
def test_memory_is_flat_over_many_steps_of_changing_graphs():
    kinds = [cases.reentrant_layerdrop, cases.layerdrop, cases.accumulate, cases.two_forwards]

    def body(rank, world):
        subject = Subject(rank, world)
        optimizer, sizes = torch.optim.AdamW(subject.raw.parameters(), lr=1e-4), []
        for step in range(WARM_UP_STEPS + STEPS + 1):
            subject.run(kinds[step % 7 % 4].step, step)
            optimizer.step()
            optimizer.zero_grad()
            if step >= WARM_UP_STEPS and (step - WARM_UP_STEPS) % (STEPS // 10) == 0:
                subject.model.diagnose()
                sizes.append(resident_megabytes())
        subject.model.check_replicas()
        assert sizes[-1] - sizes[1] < 1, sizes

    run_ranks(body, deadline=500)
