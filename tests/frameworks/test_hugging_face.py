import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback, TrainingArguments

import flexreduce
from support import cases, model_cases
from support.frameworks import assert_mean_of_local, clean_copy, pose_as_torchrun
from support.ranks import run_ranks


class CheckedTrainer(Trainer, TrainerCallback):
    """Runs each micro-batch on an unwrapped twin too, and compares before each optimizer step."""

    def __init__(self, build, folder, **arguments):
        torch.manual_seed(0)
        raw, rows = build(), torch.randint(4, model_cases.VOCAB, (64, 6))
        self.twin, self.checked_steps = clean_copy(raw), 0
        super().__init__(
            raw,
            TrainingArguments(
                folder,
                use_cpu=True,
                per_device_train_batch_size=2,
                max_grad_norm=0,
                max_steps=6,
                learning_rate=0.01,
                disable_tqdm=True,
                **arguments,
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        )
        self.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.twin.load_state_dict(self.model.state_dict())
        self.twin.zero_grad()

    def training_step(self, model, inputs, num_items_in_batch=None):
        with torch.random.fork_rng():
            super().training_step(self.twin, dict(inputs), num_items_in_batch)
        return super().training_step(model, inputs, num_items_in_batch)

    def on_pre_optimizer_step(self, *_, **__):
        assert isinstance(self.model_wrapped, flexreduce.FlexDDP)
        assert_mean_of_local(self.model, self.twin)
        self.checked_steps += 1


def test_esm_under_trainer_needs_no_flag(tmp_path, transport):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        trainer = CheckedTrainer(model_cases.esm, tmp_path, ddp_find_unused_parameters=False)
        with flexreduce.patch():
            trainer.train()
        return trainer.checked_steps

    assert run_ranks(body) == [6, 6]


def test_lora_with_reentrant_checkpoints_and_accumulation_resumes(tmp_path, transport):
    def trained(checkpoint):
        trainer = CheckedTrainer(
            model_cases.lora_llama, tmp_path, gradient_accumulation_steps=3, save_steps=3
        )
        with flexreduce.patch():
            trainer.train(checkpoint)
        dist.barrier()
        assert trainer.model_wrapped.stats().rounds == trainer.checked_steps
        return trainer.checked_steps, trainer.model.state_dict()

    def body(rank, world):
        pose_as_torchrun(rank, world)
        whole, resumed = trained(None), trained(str(tmp_path / "checkpoint-3"))
        assert (whole[0], resumed[0]) == (6, 3)
        torch.testing.assert_close(whole[1], resumed[1])

    run_ranks(body)


@pytest.mark.parametrize("arms_late", [False, True])
def test_accelerate_accumulates_on_a_changing_graph(arms_late, transport):
    def loss_of(model, seed):
        torch.manual_seed(seed)
        return cases.mse(model(cases.batch(), path=cases.random_layers(), run=cases.reentrant))

    def body(rank, world):
        pose_as_torchrun(rank, world)
        accelerator, raw = Accelerator(cpu=True), cases.Net()
        twin = clean_copy(raw)
        with flexreduce.patch():
            model = accelerator.prepare(raw)
        assert accelerator.unwrap_model(model) is raw
        for seed in range(100 * rank, 100 * rank + 12, 2):
            for module in (twin, raw):
                module.zero_grad()
            loss_of(twin, seed).backward()
            loss_of(twin, seed + 1).backward()
            with accelerator.no_sync(model):
                accelerator.backward(loss_of(model, seed))
                if arms_late:
                    loss = loss_of(model, seed + 1)
                    with accelerator.trigger_sync_in_backward(model):
                        accelerator.backward(loss)
            if not arms_late:
                accelerator.backward(loss_of(model, seed + 1))
            assert_mean_of_local(raw, twin)
        return model.stats().rounds

    assert run_ranks(body) == [6, 6]


def test_accelerate_refuses_a_model_that_is_already_wrapped():
    def body(rank, world):
        pose_as_torchrun(rank, world)
        with pytest.raises(ValueError, match="wrapped twice"):
            Accelerator(cpu=True).prepare(flexreduce.FlexDDP(cases.Net()))(cases.batch())

    run_ranks(body)
