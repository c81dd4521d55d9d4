"""The job that each rank of the two simulated hosts runs: `job.py SCENARIO [FOLDER]`."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from flexreduce import FlexDDP, RankLostError
from flexreduce._ranks import sockets
from support import cases, hard_cases
from support.faults import step_that_calls
from support.oracle import Subject, train


def exact(rank, world):
    torch.set_default_dtype(torch.float64)
    for case in (cases.reentrant_layerdrop, hard_cases.hook_runs_a_backward_on_a_sent_layer):
        digests, history = train(case, rank, world, steps=10)
        dist.all_gather_object(everyones := [None] * world, digests)
        assert everyones == [digests] * world
    print(f"exact on {history[-1].transport}")


def slow_link(rank, world):
    """The link needs at least 0.16 s for the 4 MB of gradients, and rank 3 is then slow too."""
    for delay in (0, 0.8):
        model = FlexDDP(torch.nn.Linear(1024, 1024))
        for _ in range(5):
            time.sleep(delay * (rank == 3))
            model(torch.ones(1024)).sum().backward()
        found = model.diagnose()
        assert found.communication_seconds > 0.15, found
        assert found.slowest_rank == (3 if delay else None), found
        assert ("rank 3" if delay else "reduce_dtype") in found.advice, found
    print("diagnosed")


def cut(rank, world):
    subject = Subject(rank, world, stall_seconds=3)
    subject.check_steps()
    dist.barrier()
    unplug = step_that_calls(lambda: subprocess.run(["ip", "link", "set", "link0", "down"]), 2)
    try:
        subject.run(unplug)
        subject.run()
    except RankLostError as error:
        os.write(1, f"RankLostError on {rank}: {error}\n".encode())  # One write, so one line.
    if rank == 2:  # torchrun's own farewell needs the link.
        time.sleep(5)
        subprocess.run(["ip", "link", "set", "link0", "up"])
    os._exit(0)


def power_loss(rank, world):
    """The group's timeout is a minute, and nothing closes a socket: only keepalive can notice."""
    sockets._IDLE_SECONDS, sockets._PROBE_SECONDS, sockets._PROBES = 1, 1, 2
    os.environ["NCCL_SOCKET_IFNAME"] = "^docker"
    del os.environ["GLOO_SOCKET_IFNAME"]
    subject = Subject(rank, world)
    subject.check_steps()
    time.sleep(5 * (rank == 3))  # A rank that is only busy outlasts the probes.
    subject.check_steps()
    dist.barrier()
    if rank == 2:
        time.sleep(0.5)
        subprocess.run(["ip", "link", "set", "link0", "down"])
    if rank < 2:
        try:
            subject.run()
        except RankLostError as error:
            os.write(1, f"RankLostError on {rank}: {error}\n".encode())
    else:
        time.sleep(12)
        subprocess.run(["ip", "link", "set", "link0", "up"])
    os._exit(0)


def resume(rank, world, folder, dies_at=None):
    subject, checkpoint = Subject(rank, world), Path(folder, "checkpoint.pt")
    model, optimizer, first = subject.model, torch.optim.AdamW(subject.raw.parameters()), 0
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(first, 12):
        if first == 0 and str(step) == dies_at:
            subject.run(step_that_calls(lambda: os.kill(os.getpid(), signal.SIGKILL), 3))
        subject.run(cases.reentrant_layerdrop.step, step)
        optimizer.step()
        optimizer.zero_grad()
        if step == 4 and rank == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), checkpoint)
    model.check_replicas()
    if rank == 0:
        torch.save((first, model.state_dict()), Path(folder, "end.pt"))


if __name__ == "__main__":
    scenario, *arguments = sys.argv[1:]
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    if scenario == "cut":
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
    globals()[scenario](dist.get_rank(), dist.get_world_size(), *arguments)
    dist.destroy_process_group()
