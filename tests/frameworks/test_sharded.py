"""Scripts that use FSDP2 through a framework, and are not edited."""

import os
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import OPTConfig, OPTForCausalLM, Trainer, TrainerCallback, TrainingArguments

import flexreduce
from sharded import oracle
from sharded.models import Stack
from sharded.scenarios import layerdrop
from support.faults import our_warnings
from support.frameworks import clean_copy, pose_as_torchrun
from support.launch import torchrun
from support.ranks import run_ranks

pytestmark = oracle.needs_support


def let_accelerate_shard_on_cpus():
    """It chooses FSDP only on accelerators. All that follows from the choice is its own code."""
    original = AcceleratorState.__init__

    def construct(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = construct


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


class CheckedTrainer(Trainer, TrainerCallback):
    """OPT with LayerDrop, tied embeddings and reentrant checkpoints, beside a bare twin."""

    def __init__(self, folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "vocab_size": 20}
        config = OPTConfig(num_hidden_layers=4, num_attention_heads=2, layerdrop=0.5, **sizes)
        raw, rows = OPTForCausalLM(config), torch.randint(4, 20, (64, 6))
        self.twin, self.checked_steps = clean_copy(raw), 0
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": True},
            max_grad_norm=0,
            max_steps=4,
            save_steps=2,
            disable_tqdm=True,
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        )
        super().__init__(
            raw, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]
        )
        self.add_callback(self)

    def whole_weights(self):
        return {name: p.full_tensor() for name, p in self.model.state_dict().items()}

    def on_step_begin(self, *_, **__):
        self.twin.load_state_dict(self.whole_weights())
        self.twin.zero_grad()

    def training_step(self, model, inputs, num_items_in_batch=None):
        seed = int(inputs["input_ids"].sum())  # Trainer would give all ranks the same LayerDrop.
        torch.manual_seed(seed)
        super().training_step(self.twin, dict(inputs), num_items_in_batch)
        torch.manual_seed(seed)
        return super().training_step(model, inputs, num_items_in_batch)

    def on_pre_optimizer_step(self, *_, **__):
        mine = {name: p.grad for name, p in self.twin.named_parameters() if p.grad is not None}
        dist.all_gather_object(everyones := [None] * 2, mine)
        for name, param in self.model.named_parameters():
            held = [each[name] for each in everyones if name in each]
            assert (param.grad is None) == (not held), name
            if held:
                oracle.assert_close(param.grad.full_tensor(), sum(held) / 2, name)
        self.checked_steps += 1


def test_trainer_trains_and_resumes(tmp_path):
    def trained(checkpoint):
        trainer = CheckedTrainer(tmp_path)
        with flexreduce.patch():
            trainer.train(checkpoint)
        return trainer.checked_steps, trainer.whole_weights()

    def body(rank, world):
        pose_as_torchrun(rank, world)
        let_accelerate_shard_on_cpus()
        whole, resumed = trained(None), trained(str(tmp_path / "checkpoint-2"))
        assert (whole[0], resumed[0]) == (4, 2)
        torch.testing.assert_close(whole[1], resumed[1])

    run_ranks(body, timeout=30)


def shard_layers(model, mesh):
    for unit in [*model.layers, model]:
        fully_shard(unit, mesh=mesh["data_parallel"])
    return model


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
