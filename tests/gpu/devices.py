"""Runs ranks on CUDA if there is a GPU, and otherwise on the simulated device of tests/streams.

CUDA does not survive a fork, and pytest's process may have started it. So these ranks come from a
fork server that has only imported torch, and what they run must be a module-level function.
"""

import multiprocessing
import os
from functools import partial
from typing import NamedTuple

import pytest
import torch

from benchmarks.cards import take_card
from streams import rig
from support.ranks import run_ranks

CARDS = torch.cuda.device_count()
PATIENCE = 60 if CARDS else 300  # The simulated device is compiled on first use.
needs_cuda = pytest.mark.skipif(not CARDS, reason="the simulated device cannot do this")
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


class Setup(NamedTuple):
    backend: str
    world: int

    def __str__(self):
        return f"{self.backend}-{self.world}"


# A backend that orders its work by streams and does not block the host.
NCCL = "nccl" if CARDS else "simccl"
ONE_RANK, TWO_RANKS = (Setup(NCCL, world) for world in (1, 2))
GLOO = pytest.param(Setup("gloo", 2), marks=needs_cuda)


def on(*setups):
    return pytest.mark.parametrize("setup", setups, ids=str)


def prepare_device(rank, world):
    if CARDS:
        take_card(rank, world)
    else:
        rig.device()
    torch.set_default_device(torch.device("cuda", rank % CARDS) if CARDS else "sim:0")


def _prepare(environment, rank, world):
    os.environ.update(environment)
    prepare_device(rank, world)


def check_order(where=""):
    assert CARDS or not rig.device().races(), f"{where} {rig.device().races()}"


def _run_then_check_order(body, rank, world):
    result = body(rank, world)
    check_order()
    return result


def on_devices(body, setup=ONE_RANK, environment=None, **how):
    """As `run_ranks`, with the rank's device as the default one."""
    return run_ranks(
        partial(_run_then_check_order, body),
        setup.world,
        backend=setup.backend,
        prepare=partial(_prepare, environment or {}),
        start_method="forkserver",
        **{"timeout": PATIENCE, "deadline": PATIENCE, **how},
    )


def keep_stream_busy():
    """Work that ought to wait for the current stream, and does not, will then run too early.

    The simulated device needs no delay, since it reports a missing wait as a race.
    """
    if CARDS:
        torch.cuda._sleep(20_000_000)
