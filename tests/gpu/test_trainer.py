"""Trainer on cards, where Accelerate itself chooses FSDP2."""

from functools import partial

import pytest
import torch

from gpu.devices import TWO_RANKS, needs_two_cards, on_devices
from sharded.oracle import needs_support
from support.frameworks import pose_as_torchrun

pytestmark = [needs_two_cards, needs_support]


def train(folder, rank, world):
    from support.sharded_trainer import train_and_resume

    torch.set_default_device(None)
    pose_as_torchrun(rank, world)
    train_and_resume(folder, "cuda")


def test_trainer_trains_and_resumes_with_fsdp2(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    on_devices(partial(train, tmp_path), TWO_RANKS)
