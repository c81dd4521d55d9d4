"""torch's two composable `replicate` functions, under `patch()` and `flexreduce run`."""

import copy
import importlib
import textwrap

import pytest
import torch

import flexreduce
from meshes.model import Batch, bare_model, expected_gradients
from sharded.oracle import device_mesh, needs_support
from support.launch import torchrun
from support.marks import slow
from support.oracle import assert_gradients
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals
PACKAGE = "torch.distributed._composable"


@pytest.mark.parametrize(
    "name", ["replicate", pytest.param("replicate_with_fsdp", marks=needs_support)]
)
def test_patch_reaches_it_although_its_first_forward_comes_later(name):
    replicate = importlib.import_module(f"{PACKAGE}.{name}").replicate

    def body(rank, world):
        bare = bare_model()
        model, native = copy.deepcopy(bare), copy.deepcopy(bare)
        with flexreduce.patch():
            if name == "replicate":
                replicate(model)
            else:
                for unit in (*(layer.dense for layer in model.layers), model):
                    replicate(unit, mesh=device_mesh())
        assert not hasattr(replicate(native), "sync_gradients")
        for step in range(5):
            batches = [[Batch(step, denses=(step % 3,))], [Batch(9, experts=(step % 4,))]]
            if step % 2 == 0:  # This rank has nothing to learn from, even in the first step.
                batches[1] = []
            model.zero_grad()
            model(batches[rank][0]).backward() if batches[rank] else model.sync_gradients()
            assert_gradients(model, expected_gradients(bare, batches))

    run_ranks(body)


def test_the_options_of_an_inner_patch_come_first():
    replicate = importlib.import_module(f"{PACKAGE}.replicate").replicate

    def body(rank, world):
        with flexreduce.patch(unused_rounds=1, stall_seconds=7), flexreduce.patch(unused_rounds=2):
            model = replicate(torch.nn.Linear(1, 1))
        options = model._flex_wrapper().reducer._options
        return options.unused_rounds, options.stall_seconds

    assert run_ranks(body, 1) == [(2, 7)]


@pytest.mark.parametrize("name", [slow("replicate"), slow("replicate_with_fsdp")])
def test_run_reaches_it(name, tmp_path):
    if name == "replicate_with_fsdp" and torch.__version__ < (2, 13):
        pytest.skip("fully_shard needs torch 2.13")
    source = f"""
        from {PACKAGE}.{name} import replicate
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        model = replicate(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward() if dist.get_rank() else model.sync_gradients()
        print(f"mean {{model.bias.grad.sum().item()}}", flush=True)
        dist.destroy_process_group()
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(source))
    output = torchrun("-m", "flexreduce", "run", script)
    assert output.count("mean 0.5") == 2 and "is on, with 2 ranks" in output
