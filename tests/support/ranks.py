"""Run a function in real ranks that share a group on loopback."""

import faulthandler
import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DIED = "died"


def _rank_main(body, prepare, rank, world, store, backend, timeout, deadline, pipe):
    gc.freeze()  # A collection would otherwise copy every page that the fork shares.
    faulthandler.enable(file=2)
    faulthandler.dump_traceback_later(deadline - 1, file=2)
    torch.set_num_threads(1)  # Remakes torch's pool now. Autograd's threads would race to do it.
    try:
        if prepare:
            prepare(rank, world)
        dist.init_process_group(
            backend,
            store=dist.FileStore(store, world),
            rank=rank,
            world_size=world,
            timeout=timedelta(seconds=timeout),
        )
        torch.manual_seed(0)
        pipe.send((True, body(rank, world)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    # Stay connected until killed, so that this rank's end is no fault for its peers.
    time.sleep(deadline)
    os._exit(1)


def _collect(pipes, deadline, may_die, never_return):
    results = [None] * len(pipes)
    pending = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in never_return}
    end = time.monotonic() + deadline
    while pending:
        ready = wait(list(pending), timeout=max(0.0, end - time.monotonic()))
        assert ready, f"ranks {sorted(pending.values())} hung"
        for pipe in ready:
            rank = pending.pop(pipe)
            try:
                succeeded, results[rank] = pipe.recv()
            except EOFError:
                succeeded, results[rank] = rank in may_die, DIED
            assert succeeded, f"rank {rank}: {results[rank]}"
    return results


def run_ranks(
    body,
    world=2,
    *,
    backend="gloo",
    timeout=60,
    deadline=120,
    may_die=(),
    never_return=(),
    prepare=None,
    start_method="fork",
):
    """Return each rank's ``body(rank, world)``, as plain Python values.

    An exception, a hang past ``deadline`` or a death fails the test. ``timeout`` is the group's.
    ``prepare(rank, world)`` runs in each rank before the group is made.
    """
    context = multiprocessing.get_context(start_method)
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (
                    body,
                    prepare,
                    rank,
                    world,
                    f"{folder}/store",
                    backend,
                    timeout,
                    deadline,
                    sender,
                )
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                sender.close()
                pipes.append(receiver)
            return _collect(pipes, deadline, may_die, never_return)
        finally:
            for process in processes:
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()
