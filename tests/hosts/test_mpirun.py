"""The manual's mpirun recipes, word for word, with Open MPI on two simulated hosts."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from flexreduce._cluster import launched_place
from support.launch import can_run, recipe, run, shell
from support.marks import slow

needs_two_hosts = pytest.mark.skipif(
    not shutil.which("mpirun")
    or not can_run("unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"),
    reason="needs Open MPI, iproute2 and the right to make network namespaces",
)
JOB = Path(__file__).with_name("job.py")
TORCHRUNS, RANKS = (recipe(f"mpirun --hostfile hosts --map-by ppr:{n}:") for n in (1, "$GPUS"))


def on_two_hosts(command, folder):
    script = Path(__file__).with_name("with_mpirun.sh")
    (folder / "recipe.sh").write_text(command)
    return shell(f"{script} bash recipe.sh", env={"GPUS": "2", "HEAD": "10.77.0.1"}, cwd=folder)


@needs_two_hosts
@pytest.mark.parametrize("command", [TORCHRUNS, slow(RANKS)], ids=["torchrun", "no_torchrun"])
def test_gradients_are_exact(command, tmp_path):
    output = on_two_hosts(command.replace("train.py", f"{JOB} exact"), tmp_path)
    assert output.count("exact on process_group") == 4 and "could not connect" not in output


@needs_two_hosts
@pytest.mark.slow
def test_doctor_needs_only_the_first_hosts_address(tmp_path):
    launcher = RANKS.partition(" sh -c")[0]
    output = on_two_hosts(f"{launcher} python -m flexreduce doctor", tmp_path)
    lines = re.findall(r"rank (\d) of 4 on node(\d): round ok .* (\d+) of (\d+) cores", output)
    assert sorted(line[:2] for line in lines) == [("0", "0"), ("1", "0"), ("2", "1"), ("3", "1")]
    assert output.count("self-check") == 2


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", (5, 8, 1, 4)),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", (5, 8, 1, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", None),  # The batch script itself.
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", (9, 16, 0, None)),
    ],
)
def test_a_rank_finds_its_place_under_other_launchers(variables, place, monkeypatch):
    for setting in variables.split():
        monkeypatch.setenv(*setting.split("="))
    assert launched_place() == place


def test_doctor_says_what_a_launcher_has_left_out():
    variables = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    output = run(sys.executable, "-m", "flexreduce", "doctor", env=variables, succeeds=False)
    assert "rank 1 of 2" in output and "-x MASTER_ADDR" in output
