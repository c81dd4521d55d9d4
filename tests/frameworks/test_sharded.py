"""Scripts that use FSDP2 through a framework, and are not edited."""

import os
import sys
from contextlib import suppress

import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import flexreduce
from sharded import oracle
from sharded.models import Stack
from sharded.scenarios import layerdrop
from support.faults import our_warnings
from support.frameworks import clean_copy, let_accelerate_shard_on_cpus, pose_as_torchrun
from support.launch import torchrun
from support.ranks import run_ranks
from support.sharded_trainer import train_and_resume

pytestmark = oracle.needs_support


def test_accelerate():
    def body(rank, world):
        pose_as_torchrun(rank, world)
        let_accelerate_shard_on_cpus()
        os.environ.update(
            ACCELERATE_USE_FSDP="true",
            FSDP_VERSION="2",
            FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
            FSDP_TRANSFORMER_CLS_TO_WRAP="Layer",
            FSDP_RESHARD_AFTER_FORWARD="true",
        )
        accelerator, bare = Accelerator(cpu=True), Stack()
        raw = clean_copy(bare)
        with our_warnings() as texts, flexreduce.patch():
            model, _ = accelerator.prepare(raw, torch.optim.AdamW(raw.parameters()))
        assert not texts
        oracle.compare(model, bare, layerdrop)

    run_ranks(body, timeout=20)


def test_trainer_trains_and_resumes(tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        let_accelerate_shard_on_cpus()
        train_and_resume(tmp_path, "cpu")

    run_ranks(body, timeout=30)


def shard_layers(model, mesh):
    for unit in [*model.layers, model]:
        fully_shard(unit, mesh=mesh["data_parallel"])
    return model


@pytest.mark.slow
def test_fabric_under_the_launcher():
    output = torchrun("-m", "flexreduce", "run", __file__, deadline=120)
    assert output.count("exact under Fabric") == 2 and "wrapped nothing" not in output


def train_under_fabric():
    torch.set_default_dtype(torch.float64)
    strategy = ModelParallelStrategy(shard_layers, data_parallel_size=2, tensor_parallel_size=1)
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
    fabric.launch()
    torch.manual_seed(0)
    bare = Stack()
    model = fabric.setup(clean_copy(bare))

    def step(module, rank, number):
        return layerdrop(model if module is model.module else module, rank, number)

    for number in range(4):
        oracle.check_step(model.module, bare, step, number)
        model.zero_grad()
        bare.zero_grad()
    print("exact under Fabric", file=sys.stderr)


def test_old_fsdp_is_told_once_how_to_move():
    def body(rank, world):
        with our_warnings() as texts, flexreduce.patch():
            for _ in range(2):
                with suppress(RuntimeError):  # It refuses CPUs, after our advice.
                    FullyShardedDataParallel(nn.Linear(2, 2))
        return texts

    (advice,) = run_ranks(body)[0]
    assert "Move to FSDP2" in advice


@pytest.mark.parametrize("is_inside", [True, False])
def test_only_what_is_sharded_inside_the_block_is_ours(is_inside):
    def body(rank, world):
        with flexreduce.patch():
            inside = fully_shard(nn.Linear(2, 2))
        return hasattr(inside if is_inside else fully_shard(nn.Linear(2, 2)), "sync_gradients")

    assert run_ranks(body, 1) == [is_inside]


if __name__ == "__main__":
    train_under_fabric()
