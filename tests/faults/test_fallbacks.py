"""When the host channel or shared memory cannot be had, training goes on."""

import os
import re
import signal
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flexreduce import PeerBackwardError
from support import cases
from support.faults import net_with_buffers, our_warnings, step_that_calls
from support.launch import can_run, run, torchrun_command
from support.marks import slow
from support.oracle import Subject
from support.ranks import run_ranks


@pytest.mark.parametrize("build", [cases.Net, net_with_buffers])
def test_without_a_host_channel_one_warning_names_the_cure(build, transport):
    def body(rank, world):
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with our_warnings() as texts:
            subject = Subject(rank, world, build)
            subject.check_steps(8, cases.reentrant_layerdrop.step)
            with pytest.raises(ZeroDivisionError if rank == 1 else PeerBackwardError):
                subject.run(step_that_calls(lambda: 1 / 0))
            subject.check_steps(5)
        return texts

    (text,), *others = run_ranks(body, world=3)
    assert "rank 1" in text and "Set GLOO_SOCKET_IFNAME" in text and others == [[], []]


def test_shared_memory_has_no_name_and_is_closed_to_other_users():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        (ours,) = [link for link in links if os.readlink(link).startswith("/dev/shm/#")]
        dist.barrier()
        return ours.stat().st_nlink, stat.S_IMODE(ours.stat().st_mode)

    assert run_ranks(body) == [(0, 0o600)] * 2


@pytest.mark.skipif(not can_run("unshare", "--mount", "true"), reason="needs the right to mount")
@pytest.mark.parametrize("fills", [slow("before"), "during"])
def test_a_64_mb_dev_shm_falls_back_with_one_warning(fills):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, "sh", *torchrun_command()]
    output = run(*command, __file__, fills)
    assert output.count("exact on process_group") == 2
    assert output.count("flexreduce cannot use shared memory") == 1


@pytest.mark.skipif(not can_run("unshare", "--mount", "true"), reason="needs the right to mount")
def test_killed_ranks_leave_no_shared_memory_in_use():
    """The file has no name, so only the file system's own count can show that it is gone."""
    used = "echo pages $(($(stat -f -c '%b - %f' /dev/shm)))"
    script = f'mount -t tmpfs tmpfs /dev/shm; "$@"; {used}'
    output = run(
        "unshare", "--mount", "sh", "-c", script, "sh", *torchrun_command(), __file__, "die"
    )
    *while_training, afterwards = map(int, re.findall(r"^pages (\d+)$", output, re.MULTILINE))
    assert while_training and min(while_training) > 0 and afterwards == 0, output


def die_while_training():
    dist.init_process_group("gloo")
    subject = Subject(dist.get_rank(), 2)
    subject.check_steps()
    space = os.statvfs("/dev/shm")
    os.write(1, f"pages {space.f_blocks - space.f_bfree}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


def outgrow_shared_memory(fills):
    def build():
        net = cases.Net()
        net.ballast = torch.nn.Parameter(torch.zeros(5_000_000), requires_grad=fills == "before")
        return net

    def step_of(model, raw, rank, step):
        raw.ballast.requires_grad_(fills == "before" or step >= 2)
        (cases.mse(model(cases.batch())) + rank * raw.ballast.sum()).backward()

    dist.init_process_group("gloo")
    subject = Subject(dist.get_rank(), 2, build)
    assert (subject.model.stats().transport == "shared_memory") == (fills == "during")
    subject.check_steps(7, step_of)
    print("exact on " + subject.model.stats().transport)
    dist.destroy_process_group()


if __name__ == "__main__":
    import sys

    die_while_training() if sys.argv[1] == "die" else outgrow_shared_memory(sys.argv[1])
