"""Lightning's strategy names, its spawned ranks, its YAML files and the callback."""

import importlib
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

import flexreduce.integrations.lightning as ours
from support.frameworks import logged_scalars
from support.launch import ROOT, run
from support.ranks import run_ranks

JOB = Path(__file__).with_name("lightning_job.py")


@pytest.mark.parametrize(
    ("name", "start_method"), [("flexddp", "popen"), ("flexddp_spawn", "spawn")]
)
@pytest.mark.parametrize(
    ("package", "entry", "kind"),
    [
        ("lightning", "Trainer", "lightning.FlexDDPStrategy"),
        ("lightning", "Fabric", "lightning.FlexDDPFabricStrategy"),
        ("pytorch_lightning", "Trainer", "pytorch_lightning.FlexDDPStrategy"),
        ("lightning_fabric", "Fabric", "pytorch_lightning.FlexDDPFabricStrategy"),
    ],
)
def test_importing_registers_the_names(package, entry, kind, name, start_method):
    build = getattr(importlib.import_module(package), entry)
    strategy = build(accelerator="cpu", devices=2, strategy=name).strategy
    found = f"{type(strategy).__module__}.{type(strategy).__name__}"
    assert (found, strategy._start_method) == (f"flexreduce.integrations.{kind}", start_method)


def test_it_works_with_pytorch_lightning_alone_and_says_if_there_is_neither():
    code = """
import sys, pytest
sys.modules.update(lightning=None, pytorch_lightning=None)
with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
    import flexreduce.integrations.lightning
del sys.modules["pytorch_lightning"]
from flexreduce.integrations.lightning import FlexDDPStrategy
from pytorch_lightning import Trainer
print(isinstance(Trainer(strategy="flexddp").strategy, FlexDDPStrategy))
"""
    assert run(sys.executable, "-c", code).endswith("True\n")


def test_a_bad_option_raises_before_any_rank_starts():
    with pytest.raises(ValueError, match="reduce_dtype must be"):
        ours.FlexDDPStrategy(reduce_dtype="bf17")


def test_a_strategy_pickled_without_our_options_wraps_in_flexddp():
    def body(rank, world):
        earlier = ours.FlexDDPFabricStrategy(parallel_devices=[torch.device("cpu")] * world)
        earlier.cluster_environment = LightningEnvironment()
        del earlier._flex_options
        wrapped = pickle.loads(pickle.dumps(earlier)).setup_module(torch.nn.Linear(2, 2))
        return type(wrapped).__name__

    assert run_ranks(body) == ["FlexDDP"] * 2


@pytest.mark.slow
def test_spawned_ranks_get_flexddp_from_a_patch_or_by_name(tmp_path):
    output = run(sys.executable, JOB, "spawn", cwd=tmp_path)
    assert re.findall("checked (.*)", output) == ["None 11"] * 2 + ["None 60.0"] * 2
    assert "wrapped nothing" not in output


@pytest.mark.slow
def test_the_manuals_yaml_sets_our_options_and_the_callback_feeds_tensorboard(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S)
    (config := tmp_path / "config.yaml").write_text(text)
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "log_every_n_steps": 4}
    flags = [f"--trainer.{name}={value}" for name, value in trainer.items()]
    command = [JOB, "fit", "--config", config, "--model.delay=0.1", *flags]
    output = run(sys.executable, *command, "--trainer.enable_progress_bar=false", cwd=tmp_path)
    assert output.count("checked torch.bfloat16 120") == 2
    assert len(re.findall("wait for rank 1 on .* in forward", output)) == 1
    scalars = logged_scalars(tmp_path)
    assert list(scalars["flexreduce/step_seconds"]) == [3, 7, 11]
    assert scalars["flexreduce/slowest_rank"][11] == 1
    (saved,) = tmp_path.glob("lightning_logs/*/config.yaml")
    assert "flexreduce.integrations.lightning.FlexDDPStrategy" in saved.read_text()
