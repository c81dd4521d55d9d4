"""A rank that dies, stalls or is interrupted."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from flexreduce import PeerBackwardError, RankLostError
from support.cases import Net, ThreeHeads, task_head_per_rank
from support.faults import listen_to_log, net_with_buffers, step_that_calls
from support.launch import torchrun
from support.marks import slow
from support.oracle import Subject
from support.ranks import DIED, run_ranks

pytestmark = pytest.mark.usefixtures("transport")


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


@pytest.mark.parametrize("world", [2, 3, 6])
@pytest.mark.parametrize("steps_before", [0, 4])
def test_a_killed_rank_is_named_promptly_whatever_the_timeout(world, steps_before):
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps(steps_before)
        dist.barrier()
        started = time.monotonic()
        with pytest.raises(RankLostError, match="rank 1 is gone"):
            subject.run(step_that_calls(signal_self(signal.SIGKILL)))
        assert time.monotonic() - started < 10
        with pytest.raises(RankLostError, match=r"cannot go on.*rank 1"):
            subject.run()

    assert run_ranks(body, world, timeout=1800, may_die=[1])[1] == DIED


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "rank 1 is gone"), (signal.SIGSTOP, "rank 1 has not")]
)
def test_a_rank_lost_while_the_ranks_use_different_heads_is_named(number, words):
    def body(rank, world):
        subject = Subject(rank, world, ThreeHeads)
        subject.check_steps(3, task_head_per_rank.step)
        subject.raw.zero_grad()
        if rank == 1:
            subject.raw.stem[0].weight.register_hook(lambda _: signal_self(number)())
        with pytest.raises(RankLostError, match=words):
            subject.run(task_head_per_rank.step)

    run_ranks(body, timeout=5, never_return=[1])


def test_a_death_is_seen_past_the_dead_ranks_data_loader():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        if rank == 1 and os.fork() == 0:  # As a data loader's worker that is busy with a batch.
            time.sleep(20)
            os._exit(0)
        started = time.monotonic()
        with pytest.raises(RankLostError, match="rank 1 is gone"):
            subject.run(step_that_calls(signal_self(signal.SIGKILL)))
        assert time.monotonic() - started < 10

    run_ranks(body, timeout=1800, deadline=40, never_return=[1])


@pytest.mark.parametrize(
    ("build", "absence"),
    [
        (Net, lambda subject: time.sleep(100)),
        (net_with_buffers, lambda subject: time.sleep(100)),
        (Net, lambda subject: subject.run(step_that_calls(signal_self(signal.SIGSTOP)))),
    ],
    ids=["asleep", "asleep-before-buffers", "stopped"],
)
def test_an_absent_rank_is_logged_and_then_raised(build, absence):
    def body(rank, world):
        subject, log = Subject(rank, world, build, stall_seconds=3), listen_to_log()
        subject.check_steps(3)
        if rank == 1:
            absence(subject)
        with pytest.raises(RankLostError, match="rank 1 has not reached round 4"):
            subject.run()
        assert len(log) == 1 and "rank 1 has not reached round 4" in log[0], log

    run_ranks(body, world=4, timeout=8, never_return=[1])


def test_a_slow_rank_is_logged_and_training_goes_on():
    def body(rank, world):
        subject, log = Subject(rank, world, stall_seconds=2), listen_to_log()
        threads = threading.active_count()
        subject.check_steps()
        assert threading.active_count() == threads and not log
        time.sleep(4 * rank)
        subject.check_steps()
        while threading.active_count() > threads:
            time.sleep(0.1)
        dist.barrier()
        subject.check_steps(1)
        time.sleep(0.6)  # A long wait at that barrier has a roll call too, until the next poll.
        keys = dist.distributed_c10d._get_default_store().list_keys()
        assert keys and not [key for key in keys if "flexreduce" in key]
        return log

    (line,), nothing = run_ranks(body)
    assert "rank 0 has waited" in line and "rank 1 has not" in line and not nothing


def test_ctrl_c_ends_a_wait():
    def body(rank, world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        subject = Subject(rank, world)
        subject.check_steps()
        time.sleep(100 * rank)
        threading.Timer(1, signal_self(signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            subject.run()

    run_ranks(body, timeout=1800, deadline=30, never_return=[1])


def test_ctrl_c_in_a_hook_of_a_healthy_job_is_only_a_failed_backward():
    def interrupt():
        signal.raise_signal(signal.SIGINT)

    def body(rank, world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        subject = Subject(rank, world)
        subject.check_steps()
        time.sleep(0.2 * (rank == 0))
        with pytest.raises(KeyboardInterrupt if rank == 1 else PeerBackwardError):
            subject.run(step_that_calls(interrupt))
        subject.check_steps()

    run_ranks(body)


def test_a_handler_that_only_notes_ctrl_c_lets_the_step_finish():
    def body(rank, world):
        signal.signal(signal.SIGINT, lambda *_: noted.append(True))
        subject, noted = Subject(rank, world), []
        subject.check_steps()
        threading.Timer(0.3, signal_self(signal.SIGINT)).start()
        time.sleep(3 * rank)  # Longer than a wait that is left to finish anyway.
        subject.check_steps()
        return noted

    assert run_ranks(body) == [[True]] * 2


def test_a_group_can_be_destroyed_while_its_collectives_wait_for_a_lost_rank():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps(5)
        if rank == 1:
            del subject
            gc.collect()
            time.sleep(100)
        with pytest.raises(RankLostError, match="rank 1 is gone"):
            subject.run()
        del subject
        dist.destroy_process_group()
        gc.collect()

    run_ranks(body, timeout=1800, deadline=30, never_return=[1])


@pytest.mark.parametrize("ending", ["return", slow("interrupt")])
def test_a_process_ends_cleanly_without_destroy_process_group(ending):
    output = torchrun(Path(__file__).with_name("abrupt_end.py"), ending, deadline=90)
    assert output.count("ended by " + ending) == (2 if ending == "return" else 1), output


def test_forked_workers_leave_training_alone():
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return nn.functional.one_hot(torch.tensor(index), 8)

    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        for _ in range(2):
            before = [parameter.grad.clone() for parameter in subject.raw.parameters()]
            rows = list(torch.utils.data.DataLoader(Rows(), num_workers=2))
            assert torch.cat(rows).argmax(1).tolist() == list(range(6))
            assert all(map(torch.equal, before, (p.grad for p in subject.raw.parameters())))
            subject.check_steps()

    run_ranks(body)
