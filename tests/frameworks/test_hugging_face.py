import os
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import flexreduce
from flexreduce.integrations.transformers import FlexDDPCallback
from support import cases, model_cases
from support.faults import listen_to_log, our_warnings
from support.frameworks import assert_mean_of_local, clean_copy, logged_scalars, pose_as_torchrun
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


def default_trainer(folder, delay, **arguments):
    """`delay(batch)` is how long this rank takes to load that batch."""
    rows, batches = torch.randint(4, model_cases.VOCAB, (256, 6)), []

    def collate(chosen):
        batches.append(ids := torch.stack(chosen))
        time.sleep(delay(len(batches)))
        return {"input_ids": ids, "labels": ids}

    arguments = TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, save_strategy="no", **arguments
    )
    # For this model the Trainer gathers a count of tokens from all ranks before each forward.
    model = LlamaForCausalLM(LlamaConfig(**model_cases.ENCODER))
    model.unused = torch.nn.Linear(8, 8)
    return Trainer(model, arguments, collate, list(rows), list(rows[:16]))


def test_a_patch_warns_only_if_the_trainer_trains_with_no_wrapper(tmp_path):
    def warnings_of(call):
        with our_warnings() as texts, flexreduce.patch():
            call()
        return len(texts)

    def body(rank, world):
        pose_as_torchrun(rank, world)
        early = default_trainer(tmp_path, lambda _: 0, max_steps=2)
        usual = default_trainer(tmp_path, lambda _: 0, max_steps=2, eval_on_start=True)
        both = default_trainer(tmp_path, lambda _: 0, max_steps=2)
        # Accelerate 1.16 does not wrap a model that it has prepared for evaluation.
        count = warnings_of(lambda: (both.evaluate(), both.train()))
        assert count == (both.model_wrapped is both.model)
        calls = [early.evaluate, usual.train, usual.train, usual.evaluate]
        assert list(map(warnings_of, calls)) == [0] * 4
        assert isinstance(usual.model_wrapped, flexreduce.FlexDDP)
        assert warnings_of(early.train) == (early.model_wrapped is early.model)

    run_ranks(body)


def test_a_rank_that_stalls_in_loading_data_is_named(tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        trainer = default_trainer(tmp_path, lambda at: 3 * (rank == 1 and at == 4), max_steps=5)
        log = listen_to_log()
        with flexreduce.patch(stall_seconds=1.5):
            trainer.train()
        return log

    (line,), stalled = run_ranks(body)
    assert "script or its framework, which rank 1 has not reached" in line and not stalled


def test_the_callback_feeds_tensorboard_and_names_a_slow_loader(tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(tmp_path)
        options = {"max_steps": 12, "logging_steps": 4, "report_to": "tensorboard"}
        trainer, log = default_trainer(tmp_path, lambda _: 0.1 * rank, **options), listen_to_log()
        trainer.add_callback(FlexDDPCallback(trainer))
        with flexreduce.patch():
            trainer.train()
        if rank == 0:
            trainer.log({"alone": 1})
        return log, trainer.state.log_history[2]["flexreduce/slowest_rank"]

    ((text,), slowest), other = run_ranks(body)
    assert "rank 1 on" in text and "before forward" in text and other == ([], 1) and slowest == 1
    scalars = logged_scalars(tmp_path)
    assert list(scalars["train/flexreduce/waiting_share"]) == [4, 8, 12]
    assert scalars["train/flexreduce/slowest_rank"][12] == 1
    assert scalars["train/flexreduce/skipped_megabytes"][12] > 0


def test_the_callback_says_so_if_flexreduce_is_off(tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        trainer = default_trainer(tmp_path, lambda _: 0, max_steps=2, logging_steps=1)
        trainer.add_callback(FlexDDPCallback(trainer))
        log = listen_to_log()
        trainer.train()
        return log

    (text,), _ = run_ranks(body)
    assert "was not on" in text and "flexreduce.patch()" in text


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
