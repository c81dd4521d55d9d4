"""A LLaVA of which only the projector trains, under Trainer, with batches that have no image."""

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import flexreduce
from sharded import oracle
from support.frameworks import clean_copy, let_accelerate_shard_on_cpus, pose_as_torchrun
from support.oracle import assert_gradients, mean_of
from support.ranks import run_ranks

IMAGE_TOKEN, PATCHES = 19, 4
# By step and then by micro-batch, the ranks that have an image.
WITH_IMAGE = [[{0, 1}, {0}], [{1}, {1}], [{0}, set()], [set(), set()], [set(), {0}]]


def llava():
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=20, **sizes),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=PATCHES,
    )
    model = transformers.LlavaForConditionalGeneration(config).requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    return model


def example(step, micro_batch, rank):
    torch.manual_seed(100 * step + 10 * micro_batch + rank)
    words = torch.randint(IMAGE_TOKEN, (PATCHES + 4,))
    if rank not in WITH_IMAGE[step][micro_batch]:
        return {"input_ids": words, "labels": words}
    words[:PATCHES] = IMAGE_TOKEN
    return {"input_ids": words, "labels": words, "pixel_values": torch.randn(3, 8, 8)}


class Check(TrainerCallback):
    """It only watches, so the script is one that knows nothing of flexreduce."""

    def __init__(self, raw):
        self.raw, self.twin, self.steps = raw, clean_copy(raw), 0

    def on_pre_optimizer_step(self, *_, **__):
        gradients = []
        for micro_batch, ranks in enumerate(WITH_IMAGE[self.steps]):
            for rank in ranks:
                inputs = {k: v[None] for k, v in example(self.steps, micro_batch, rank).items()}
                (twin := clean_copy(self.twin))(**inputs).loss.backward()
                gradients.append({n: p.grad for n, p in twin.named_parameters() if p.requires_grad})
        assert_gradients(self.raw, mean_of(gradients, 4), tolerance=1e-5)
        self.steps += 1


@pytest.mark.parametrize("is_sharded", [False, pytest.param(True, marks=oracle.needs_support)])
def test_a_batch_with_no_image_counts_as_zeros(is_sharded, tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        let_accelerate_shard_on_cpus()
        raw, steps = llava(), len(WITH_IMAGE)
        rows = [
            example(step, at, each) for step in range(steps) for at in (0, 1) for each in (0, 1)
        ]
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            train_sampling_strategy="sequential",
            learning_rate=0,
            max_grad_norm=0,
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            **({"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}),
        )
        trainer = Trainer(raw, arguments, train_dataset=rows, callbacks=[check := Check(raw)])
        with flexreduce.patch():
            trainer.train()
        assert (
            oracle.is_sharded(raw)
            if is_sharded
            else isinstance(trainer.model_wrapped, flexreduce.FlexDDP)
        )
        return check.steps

    assert run_ranks(body, timeout=30) == [len(WITH_IMAGE)] * 2
