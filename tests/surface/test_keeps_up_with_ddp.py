"""Fails when the running torch's DDP has something that nobody has made work in FlexDDP.

FlexDDP inherits every new argument and method, so it seems to have them. A name joins these lists
only with a test of what it does, and a line in docs/api.md.
"""

import inspect
import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP
from flexreduce._replicated.native_interface import Logger, NativeStyleReducer
from support.cases import Net
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals

KNOWN_ARGUMENTS = {
    *("self", "module", "device_ids", "output_device", "dim", "process_group", "device_mesh"),
    *("init_sync", "broadcast_buffers", "forward_sync_buffers", "check_reduction"),
    *("bucket_cap_mb", "bucket_cap_mb_list", "gradient_as_bucket_view", "lazy_bucket_allocation"),
    *("find_unused_parameters", "static_graph", "skip_all_reduce_unused_params"),
    *("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
    *("mixed_precision", "batched_grad_copy"),
}
KNOWN_METHODS = {
    *("no_sync", "scatter", "gather", "to_kwargs", "will_sync_module_buffers"),
    *("join", "join_hook", "join_device", "join_process_group"),
    *("register_comm_hook", "broadcast_buffers"),
    *("require_manual_backward_finalization", "should_finalize_after_backward"),
    "finalize_backward",
}
# DDP's methods that call what our reducer lacks, and that FlexDDP never runs.
REPLACED = {"_ddp_init_helper", "_setup_in_backward_optimizers", "_update_process_group"}
NEVER_CALLED = {
    "_fire_reducer_autograd_hook",  # Only for mixed_precision, which is refused.
    "_match_all_reduce_for_bwd_pass",  # These two only for DDP's JoinHook, which is replaced.
    "_match_unused_params_allreduce",
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_every_argument_is_known():
    assert set(inspect.signature(DistributedDataParallel.__init__).parameters) <= KNOWN_ARGUMENTS


def test_every_public_method_is_known():
    added = public(dir(DistributedDataParallel)) - public(dir(torch.nn.Module))
    assert "no_sync" in added and added <= KNOWN_METHODS


def test_a_wrapper_has_every_public_attribute_of_ddps():
    def body(rank, world):
        native, ours = DistributedDataParallel(Net()), FlexDDP(Net())
        return [name for name in public(dir(native)) if not hasattr(ours, name)]

    assert run_ranks(body, world=1) == [[]]


def test_the_reducer_and_logger_have_every_method_that_ddp_calls():
    source = inspect.getsource(inspect.getmodule(DistributedDataParallel))
    assert vars(FlexDDP).keys() >= REPLACED
    for name in REPLACED | NEVER_CALLED:
        source = source.replace(inspect.getsource(getattr(DistributedDataParallel, name)), "")
    for attribute, ours in (("reducer", NativeStyleReducer), ("logger", Logger)):
        called = set(re.findall(rf"\.{attribute}\.(\w+)\(", source))
        called -= {"_set_mixed_precision_param_dtype"}  # The constructor refuses mixed_precision.
        assert len(called) > 4 and not {name for name in called if not hasattr(ours, name)}
