"""`fully_shard` refuses a torch whose FSDP2 lacks a private name that it uses."""

import ast
from pathlib import Path

import pytest
from torch import nn
from torch.distributed import fsdp

import flexreduce
from flexreduce._torch.fsdp_names import NEEDED, names_in
from sharded import oracle

pytestmark = [oracle.needs_support, pytest.mark.torch_internals]
SOURCE = Path(flexreduce.__file__).parent
# Only some versions have these, and the code that uses them allows for that.
OPTIONAL = {"_orig_dtype", "_partial_reduce_output_layout", "_post_backward_pending"}


def private_names_used_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        for field in ("attr", "name", "arg", "value"):
            name = getattr(node, field, None)
            if isinstance(name, str) and name.startswith("_") and not name.startswith("__"):
                yield name


def test_every_private_name_that_is_used_is_checked():
    used = {
        name for path in SOURCE.glob("_torch/fsdp_*.py") for name in private_names_used_in(path)
    }
    of_fsdp2 = {name for path in NEEDED for name in names_in(path)}
    checked = {name for names in NEEDED.values() for name in names.split()}
    assert "_to_sharded" in used & of_fsdp2
    assert used & of_fsdp2 - checked - OPTIONAL == set()


def test_torch_without_a_needed_method_is_refused(monkeypatch):
    monkeypatch.delattr(fsdp._fully_shard._fsdp_state.FSDPState, "_reset_iter_state")
    with pytest.raises(RuntimeError, match=r"has no _fsdp_state\.FSDPState\._reset_iter_state"):
        flexreduce.fully_shard(nn.Linear(2, 2))
