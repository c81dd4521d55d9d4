"""The manual's recipes for libraries that build on Trainer, against a replay with no wrapper."""

import copy
import re
from string import ascii_lowercase
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import flexreduce
from support.frameworks import assert_mean_of_local, pose_as_torchrun, tiny_gpt2
from support.launch import ROOT
from support.model_cases import ENCODER
from support.ranks import run_ranks

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.DOTALL)
WORDS = [" ".join(ascii_lowercase[at : at + 4 + at % 3]) for at in range(20)]


def for_trl(folder):
    from datasets import Dataset

    tokenizer, model = tiny_gpt2()
    return {"model": model, "tokenizer": tokenizer, "dataset": Dataset.from_dict({"text": WORDS})}


def for_sentence_transformers(folder):
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer

    letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *ascii_lowercase]
    transformers.BertTokenizer({each: at for at, each in enumerate(letters)}).save_pretrained(
        folder
    )
    config = transformers.BertConfig(**{**ENCODER, "vocab_size": 40})
    transformers.BertModel(config).save_pretrained(folder)
    dataset = Dataset.from_dict({"anchor": WORDS, "positive": [each[::-1] for each in WORDS]})
    return {"model": SentenceTransformer(str(folder), device="cpu"), "dataset": dataset}


def checking_every_step(checked):
    """Runs each batch on an unwrapped copy of the trainer's model first, with the same dropout."""
    original = transformers.Trainer.training_step

    def training_step(trainer, wrapped, inputs, *rest):
        twin = copy.deepcopy(trainer.model)
        stand_in = copy.copy(trainer)
        stand_in.model = stand_in.model_wrapped = twin
        if hasattr(trainer, "loss"):  # sentence-transformers' losses hold the model.
            stand_in.loss = type(trainer.loss)(twin, mini_batch_size=2)
        with torch.random.fork_rng():
            original(stand_in, twin, copy.deepcopy(inputs), *rest)
        loss = original(trainer, wrapped, inputs, *rest)
        assert_mean_of_local(trainer.model, twin, 1e-5)
        checked.append(type(wrapped))
        return loss

    return mock.patch.object(transformers.Trainer, "training_step", training_step)


@pytest.mark.parametrize("names_for", [for_trl, for_sentence_transformers])
def test_a_recipe_gives_the_mean_gradient(names_for, tmp_path):
    library = names_for.__name__.removeprefix("for_")
    (block,) = [block for block in BLOCKS if f"from {library} import" in block]
    exec(block.partition("\n\n")[0], {})  # The ranks are forked, so they need not import again.

    names = names_for(tmp_path)

    def body(rank, world):
        pose_as_torchrun(rank, world)
        torch.set_default_dtype(torch.float32)
        checked = []
        names["arguments"] = {
            **{"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "save_strategy": "no"},
            **{"max_steps": 3, "per_device_train_batch_size": 4},
        }
        with checking_every_step(checked):
            exec(block, names)
        names["trainer"].model_wrapped.check_replicas()
        dist.barrier()
        return checked

    assert run_ranks(body) == [[flexreduce.FlexDDP] * 3] * 2
