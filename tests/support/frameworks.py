"""Checks the gradients that a framework's own loop produces."""

import copy
import os

import torch
import torch.distributed as dist

from support.oracle import assert_gradients, gradients_of, mean_of


def pose_as_torchrun(rank, world):
    """Frameworks take up a group that exists, but read these to learn that there is one."""
    for name in ("RANK", "LOCAL_RANK"):
        os.environ[name] = str(rank)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ[name] = str(world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    torch.set_default_dtype(torch.float64)


def let_accelerate_shard_on_cpus():
    """It chooses FSDP only on accelerators. All that follows from the choice is its own code."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    original = AcceleratorState.__init__

    def construct(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = construct


def assert_mean_of_local(raw, twin, tolerance=None):
    """`twin` has this rank's gradients, from a copy that no wrapper has seen."""
    mine = {name: gradient.cpu() for name, gradient in gradients_of(twin).items()}
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), mine)
    expected = mean_of(everyones)
    assert expected
    assert_gradients(raw, expected, tolerance)


def clean_copy(module):
    twin = copy.deepcopy(module)
    twin.zero_grad()
    return twin


def logged_scalars(folder):
    """What TensorBoard would show, by tag and then by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (log_folder,) = {file.parent for file in folder.rglob("events.out.*")}
    events = EventAccumulator(str(log_folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in tags}


def tiny_gpt2():
    """Random weights and a byte vocabulary, so that nothing is downloaded."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {symbol: at for at, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    config = GPT2Config(vocab_size=260, n_embd=16, n_layer=4, n_head=2)
    return GPT2Tokenizer(vocabulary, merges=[]), GPT2LMHeadModel(config)
