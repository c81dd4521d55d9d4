"""A stalled rank is named while its peers wait in a collective that is not flexreduce's."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from diagnosis.planted import Planted, sharded, step
from flexreduce import FlexDDP
from sharded.oracle import needs_support
from support.faults import listen_to_log
from support.ranks import run_ranks

STALL = 1.2
WAITS = {
    "barrier": dist.barrier,
    "gather": lambda: dist.all_gather_object([None] * dist.get_world_size(), "loss"),
    # As under NCCL, the call returns, and the host blocks later.
    "later": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
}


def trained():
    model = FlexDDP(Planted(), stall_seconds=STALL)
    step(model)
    return model, listen_to_log()


@pytest.mark.parametrize("wait", WAITS)
def test_a_rank_that_is_stuck_is_named_once_by_each_peer(wait):
    def body(rank, world):
        model, log = trained()
        time.sleep(2 * STALL * (rank == 1))
        WAITS[wait]()
        step(model)
        return log

    (first,), stuck, (last,) = run_ranks(body, 3)
    assert not stuck and "rank 0 issued" in first and "rank 2 issued" in last
    assert "rank 1 has not reached. It may be stuck" in first


def test_a_rank_that_is_stopped_is_named():
    def body(rank, world):
        dist.all_gather_object(pids := [None] * world, os.getpid())
        _, log = trained()
        if rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
        else:
            threading.Timer(2 * STALL, os.kill, [pids[1], signal.SIGCONT]).start()
        dist.barrier()
        return log

    (line,), stopped = run_ranks(body)
    assert "rank 1 has not reached. It may be stopped" in line and not stopped


def test_ranks_that_are_all_busy_or_have_finished_are_not_named():
    def body(rank, world):
        model, log = trained()
        time.sleep(1.5 * STALL + 0.2 * rank)
        dist.barrier()
        step(model)
        if rank > 0:
            dist.destroy_process_group()
        time.sleep(1.7 * STALL)  # Rank 0 saves the model.
        return log, [thread.name for thread in threading.enumerate()]

    (first, _), (second, threads), (third, _) = run_ranks(body, 3)
    assert not first + second + third and "flexreduce-stall-watch" not in threads


def test_a_rank_that_finishes_first_is_not_named_and_may_take_the_store_with_it(capfd):
    def body(rank, world):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
        dist.broadcast_object_list(port := [store and store.port])
        dist.destroy_process_group()
        store = store or dist.TCPStore("127.0.0.1", *port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        _, log = trained()
        dist.barrier()
        time.sleep(0.05 if rank == 0 else 2 * STALL)
        return log if rank else os._exit(0)

    assert run_ranks(body, 3, may_die=[0])[1:] == [[], []]
    assert "c10d" not in capfd.readouterr().err


@pytest.mark.parametrize("wrap", [FlexDDP, pytest.param(sharded, marks=needs_support)])
def test_a_rank_that_diagnoses_alone_is_told_why_it_waits(wrap, monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_STALL_SECONDS", str(STALL))

    def body(rank, world):
        step(model := wrap(Planted()))
        log = listen_to_log()
        time.sleep(2 * STALL * rank)
        model.diagnose()
        return log

    (line,), _ = run_ranks(body)
    assert "rank 1 has not reached diagnose(), which every rank must call" in line
