"""Runs each Python block of the manual in two ranks, and follows its links."""

import re

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import Trainer, TrainingArguments

from flexreduce import FlexDDP
from meshes.model import Mixture
from sharded.models import Stack
from sharded.oracle import needs_support
from support import model_cases
from support.cases import Net, batch
from support.frameworks import pose_as_torchrun
from support.launch import ROOT
from support.ranks import run_ranks

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{at}": block
    for page in sorted(PAGES)
    for at, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if not re.search("from (trl|sentence_transformers) import", block)  # See test_recipes.py.
}


SHARDED = [BLOCKS.pop(name) for name in ("sharded-0", "sharded-1")]
MESHES = {name: BLOCKS.pop(name) for name in [*BLOCKS] if name.startswith("meshes")}


def names_for(block, rank, folder):
    """What the block takes for granted."""
    module = Net()
    torch.manual_seed(rank)
    names = {"rank": rank, "module": module, "batches": [batch() for _ in range(6)]}
    names["optimizer"] = torch.optim.SGD(module.parameters(), lr=0.1)
    if "trainer.train" in block:
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(4, 9, (16, 6))]
        arguments = TrainingArguments(folder, use_cpu=True, max_steps=2, save_strategy="no")
        names["trainer"] = Trainer(model_cases.esm(), arguments, train_dataset=rows)
    elif "accelerator" in block:
        names["accelerator"] = Accelerator(cpu=True)
    elif "FlexDDP(" not in block:
        names["model"] = FlexDDP(module)
    return names


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_block_runs_and_keeps_the_replicas_identical(block, tmp_path):
    def body(rank, world):
        pose_as_torchrun(rank, world)
        exec(block, names := names_for(block, rank, tmp_path))
        if "lightning" in block:
            return [type(names[key].strategy).__name__[:7] for key in ("trainer", "fabric")]
        model = names["trainer"].model_wrapped if "trainer" in names else names["model"]
        model.check_replicas()
        return [type(model).__name__]

    assert {name for names in run_ranks(body) for name in names} == {"FlexDDP"}


@needs_support
def test_the_sharded_blocks_train_and_resume(tmp_path):
    def body(rank, world):
        names = {"module": Stack(), "batches": [batch()], "folder": tmp_path}
        before = names["module"].head.weight.clone()
        for block in SHARDED:
            exec(block, names)
        assert not torch.equal(names["module"].head.weight.full_tensor(), before)
        return {int(state["step"]) for state in names["optimizer"].state.values()}

    assert run_ranks(body) == [{1}, {1}]


@pytest.mark.parametrize("block", MESHES.values(), ids=MESHES)
def test_a_recipe_for_a_mesh_runs(block):
    class Mixtures(nn.Module):
        def __init__(self, group):
            super().__init__()
            self.layers = nn.ModuleList([Mixture(2)])
            self.layers[0].group = group
            del self.layers[0].experts[str(1 - group.rank())]

        def forward(self, x):
            return self.layers[0](x[:, :4], torch.arange(len(x)) % 2, False).sum()

    def body(rank, world):
        names = {"torch": torch, "device": "cpu", "world": world, "module": Stack()}
        names |= {"build_with_own_experts": Mixtures, "batches": [batch()]}
        exec(block, names)
        if "model" in names:
            names["model"].check_replicas()
            return names["model"].stats().rounds == 1
        return all(each.grad is not None for each in names["module"].parameters())

    assert all(run_ranks(body, 4))


def test_the_retry_loop_survives_failures_in_forward_and_in_backward(tmp_path):
    (block,) = [block for block in BLOCKS.values() if "OutOfMemoryError" in block]

    def body(rank, world):
        names, sizes = names_for(block, rank, tmp_path), []

        def run_out(*_):
            raise torch.OutOfMemoryError

        def watch(layer, inputs, output):
            sizes.append(len(output))
            if rank == 1 and len(sizes) == 2:
                output.register_hook(run_out)
            if rank == 1 and len(sizes) == 5:
                run_out()

        names["module"].layers[1].register_forward_hook(watch)
        exec(block, names)
        names["model"].check_replicas()
        return sizes

    assert run_ranks(body) == [[4] * 7, [4, 4, 2, 4, 4, 2, 4, 4]]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings
            ], anchor
