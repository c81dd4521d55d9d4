"""Runs ranks on CUDA cards: real ones, or those of tests/emulator.

CUDA does not survive a fork, and pytest's process may have started it. So these ranks come from a
fork server that has only imported torch, and what they run must be a module-level function.
"""

import multiprocessing
import os
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pytest
import torch

from benchmarks.cards import take_card
from emulator.counters import assert_no_faults
from support.ranks import run_ranks

CARDS = torch.cuda.device_count()
PATIENCE = 120
needs_cuda = pytest.mark.skipif(not CARDS, reason="needs a GPU, or tests/emulator/run")
needs_two_cards = pytest.mark.skipif(CARDS < 2, reason="needs two cards")
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


class Setup(NamedTuple):
    backend: str
    world: int

    def __str__(self):
        return f"{self.backend}-{self.world}"


ONE_RANK, TWO_RANKS, GLOO = Setup("nccl", 1), Setup("nccl", 2), Setup("gloo", 2)


def on(*setups):
    return pytest.mark.parametrize("setup", setups, ids=str)


def prepare_device(rank, world):
    torch.set_default_device(take_card(rank, world))


def _prepare(environment, rank, world):
    os.environ.update(environment)
    prepare_device(rank, world)


def _run_without_faults(body, rank, world):
    result = body(rank, world)
    assert_no_faults()
    return result


def on_devices(body, setup=ONE_RANK, environment=None, **how):
    """As `run_ranks`, with the rank's device as the default one."""
    return run_ranks(
        partial(_run_without_faults, body),
        setup.world,
        backend=setup.backend,
        prepare=partial(_prepare, environment or {}),
        start_method="forkserver",
        **{"timeout": PATIENCE, "deadline": PATIENCE, **how},
    )


def keep_stream_busy():
    """Work that ought to wait for the current stream, and does not, will then run too early."""
    torch.cuda._sleep(20_000_000)


@contextmanager
def host_never_waits():
    """Makes torch raise where it would synchronise, and shows at the end that it does raise."""
    torch.cuda.set_sync_debug_mode("error")
    yield
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones((), device="cuda").item()
    torch.cuda.set_sync_debug_mode("default")
