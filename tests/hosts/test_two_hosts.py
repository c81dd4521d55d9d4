"""torchrun with two nodes of two ranks, in network namespaces with their own /dev/shm."""

import re
import sys
from pathlib import Path

import pytest
import torch

from support.launch import ROOT, can_run, run

pytestmark = pytest.mark.skipif(
    not can_run("unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"),
    reason="needs iproute2 and the right to make network namespaces",
)
JOB = Path(__file__).with_name("job.py")


def on_two_hosts(*arguments, rate="none", **how):
    script = ROOT / "benchmarks/two_hosts.sh"
    # With a shared store, Gloo finds the dead workers' addresses there after a restart.
    environment = {"RANKS_PER_HOST": "2", "RATE": rate, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return run(script, sys.executable, *arguments, env=environment, **how)


@pytest.mark.slow
def test_gradients_are_exact_on_a_changing_graph():
    output = on_two_hosts(JOB, "exact")
    assert output.count("exact on process_group") == 4 and "could not connect" not in output


def test_a_slow_link_is_told_from_a_slow_rank():
    assert on_two_hosts(JOB, "slow_link", rate="200mbit").count("diagnosed") == 4


@pytest.mark.slow
def test_a_cut_link_ends_in_an_error_that_names_a_rank_beyond_it():
    output = on_two_hosts(JOB, "cut")
    errors = dict(re.findall(r"RankLostError on (\d): (.*)", output))
    assert sorted(errors) == list("0123"), output
    for rank, message in errors.items():
        beyond = "[23]" if rank in "01" else "[01]"
        assert re.search(rf"rank {beyond}\b.* not (reached|answered)|store answer", message), output


@pytest.mark.slow
def test_a_host_that_goes_silent_is_noticed_long_before_the_timeout():
    output = on_two_hosts(JOB, "power_loss")
    errors = re.findall(r"RankLostError on (\d): rank [23] is gone: its host no longer", output)
    assert sorted(errors) == ["0", "1"] and "could not connect" not in output, output


@pytest.mark.slow
def test_an_elastic_restart_reaches_the_weights_of_an_unbroken_run(tmp_path):
    def end_of(name, *death):
        (folder := tmp_path / name).mkdir()
        elastic = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1", "--max-restarts", 3]
        on_two_hosts(*(elastic if death else []), JOB, "resume", folder, *death)
        return torch.load(folder / "end.pt")

    (_, unbroken), (resumed_at, resumed) = end_of("unbroken"), end_of("broken", 8)
    assert resumed_at == 5
    # A restart begins with a new layout, so Gloo's ring adds in another order.
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-12)
