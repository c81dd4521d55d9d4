"""The manual's table of what changes in the process is complete, for the classes of torch's."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from flexreduce._torch.patches import Patch
from sharded import oracle
from sharded.models import Stack
from support.cases import batch
from support.oracle import Subject

pytestmark = pytest.mark.torch_internals
MANUAL = Path(__file__).parents[2] / "docs/how-it-works.md"
CLASSES = [nn.Module, torch.Tensor, torch.optim.Optimizer, dist.Work, fsdp.FSDPModule]


@oracle.needs_support
@oracle.in_ranks()
def test_training_replaces_no_method_of_torchs_classes(rank, world):
    torch.optim.AdamW([torch.ones(1)])  # torch itself patches optimizers as it makes the first.
    before = [dict(vars(each)) for each in CLASSES]
    Subject(rank, world).check_steps()
    oracle.train(Stack, lambda model, *_: oracle.backward(model(batch())))
    for owner, attributes in zip(CLASSES, before, strict=True):
        assert [name for name, was in attributes.items() if vars(owner)[name] is not was] == []


def test_the_manual_names_every_patch():
    table = MANUAL.read_text().split("## What it changes in the process")[1]
    for path, name in (patch.value for patch in Patch):
        owner = path.partition(":")[2]
        assert re.search(rf"`{owner}\.?{name}`", table), name
