"""Every argument of DDP's works, or is refused by name before any collective."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

import flexreduce
from flexreduce import FlexDDP
from support import cases
from support.cases import Net, batch
from support.oracle import Subject, check_case
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals

DDP_ARGUMENTS = list(inspect.signature(DistributedDataParallel.__init__).parameters)
ACCEPTED = {
    "dim": 1,
    "broadcast_buffers": False,
    "forward_sync_buffers": False,
    "bucket_cap_mb": 1e-6,
    "bucket_cap_mb_list": [0.0005, 0.002],
    "check_reduction": True,
    "gradient_as_bucket_view": True,
    "skip_all_reduce_unused_params": True,
    "batched_grad_copy": True,
    "lazy_bucket_allocation": True,
}


def test_the_signature_begins_with_ddps():
    ours = list(inspect.signature(FlexDDP.__init__).parameters)
    assert ours == [
        *DDP_ARGUMENTS,
        "reduce_dtype",
        "stall_seconds",
        "unused_rounds",
        "expert_groups",
    ]


def test_the_public_names():
    assert {name: getattr(flexreduce, name).__name__ for name in flexreduce.__all__} == {
        name: name
        for name in [
            *("FlexDDP", "accumulate", "fully_shard", "patch", "Stats", "RoundStats"),
            *("Diagnosis", "RankTimes", "ModuleUsage"),
            *("SyncError", "PeerBackwardError", "RankLostError"),
        ]
    }
    added = {name for name in set(dir(FlexDDP)) - set(dir(DistributedDataParallel))}
    assert {name for name in added if not name.startswith("_")} == {
        *("sync_gradients", "check_replicas", "stats", "report", "report_rows", "diagnose"),
        "clip_grad_norm_",
        "require_backward_grad_sync",  # An attribute of DDP's instances.
    }


@pytest.mark.parametrize("name", [name for name in ACCEPTED if name in DDP_ARGUMENTS])
def test_an_accepted_argument_keeps_gradients_exact(name):
    check_case(cases.reentrant_layerdrop, **{name: ACCEPTED[name]})


def test_bucket_cap_mb_sets_the_buckets(transport):
    counts = [
        check_case(cases.plain, bucket_cap_mb=size)[0][-1].last.buckets_launched
        for size in (1e-6, 0.001, 1)
    ]
    assert counts[0] > counts[1] > counts[2] == 1


def test_delayed_parameters_are_reduced():
    def body(rank, world):
        subject = Subject(rank, world)
        subject.model._remove_autograd_hooks()
        subject.model = FlexDDP(
            subject.raw,
            delay_all_reduce_named_params=list(subject.raw.heads.named_parameters("heads")),
            param_to_hook_all_reduce=subject.raw.stem[0].weight,
        )
        subject.check_steps(3, cases.layerdrop.step)

    run_ranks(body)


def test_device_mesh():
    def body(rank, world):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "other"))
        subject = Subject(rank, world, device_mesh=init_device_mesh("cpu", (world,)))
        subject.check_steps(3, cases.layerdrop.step)
        subject = Subject(rank, world, device_mesh=mesh["replicas"])
        subject.ranks = [rank % 2, rank % 2 + 2]
        subject.check_steps(3, cases.layerdrop.step)

    run_ranks(body, world=4)


def test_ignored_parameters_stay_local():
    def body(rank, world):
        torch.manual_seed(rank)
        raw = nn.Sequential(nn.Linear(8, 2 + rank), nn.Linear(2 + rank, 8), nn.Linear(8, 8))
        ignored = ["0.weight", "0.bias", "1.weight", "1.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(raw, ignored)
        model = FlexDDP(raw)
        model(batch()).square().sum().backward()
        return raw[1].bias.grad.tolist(), raw[2].bias.grad.tolist()

    (local, shared), (other_local, other_shared) = run_ranks(body)
    assert local != other_local and shared == other_shared


def test_init_sync_false_leaves_the_weights():
    def body(rank, world):
        torch.manual_seed(rank)
        return FlexDDP(nn.Linear(2, 2), init_sync=False).module.weight.tolist()

    first, second = run_ranks(body)
    assert first != second


def stepping_in_backward():
    net = Net()
    _apply_optimizer_in_backward(torch.optim.SGD, net.heads.parameters(), {"lr": 1})
    return net


def frozen():
    return Net().requires_grad_(False)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (Net, {"reduce_dtype": torch.int8}, "reduce_dtype must be one of"),
        (Net, {"stall_seconds": 0}, "stall_seconds must be positive"),
        (Net, {"unused_rounds": 1.5}, "unused_rounds must be a whole number"),
        (Net, {"bucket_cap_mb": -1}, "bucket_cap_mb must be 0 or more"),
        (Net, {"bucket_cap_mb": "25"}, "bucket_cap_mb must be a number"),
        (Net, {"bucket_cap": 1}, "bucket_cap"),
        (Net, {"device_ids": [0, 1]}, "device_ids"),
        (Net, {"mixed_precision": _MixedPrecision()}, "not support mixed_precision.*autocast"),
        (stepping_in_backward, {}, "_apply_optimizer_in_backward.*heads.0.weight"),
        (frozen, {}, "doesn't have any parameter that requires a gradient"),
        (lambda: nn.LazyLinear(2), {}, "uninitialized"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, "'weight' on rank 0 is on the meta device"),
        (lambda: print, {}, "must be a torch.nn.Module"),
    ],
)
def test_bad_input_is_refused_before_any_collective(build, options, message):
    def body(rank, world):
        if rank == 0:  # Alone, so that a collective would hang.
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                FlexDDP(build(), **options)
        Subject(rank, world).check_steps(1)

    run_ranks(body)


@pytest.mark.parametrize("name", ["SHM", "STALL_SECONDS", "UNUSED_ROUNDS"])
def test_a_bad_variable_is_named(name, monkeypatch):
    def body(rank, world):
        with pytest.raises(ValueError, match=f"FLEXREDUCE_{name} must be"):
            FlexDDP(Net())

    monkeypatch.setenv(f"FLEXREDUCE_{name}", "often")
    run_ranks(body, world=1)


def test_no_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        FlexDDP(Net())


def test_a_rank_outside_the_group_is_told():
    def body(rank, world):
        group = dist.new_group([0])
        if rank == 1:
            with pytest.raises(ValueError, match="rank 1 is not a member of process_group"):
                FlexDDP(Net(), process_group=group)

    run_ranks(body)


@pytest.mark.parametrize(
    "wrap_twice",
    [
        lambda net: FlexDDP(FlexDDP(net)),
        lambda net: FlexDDP(DistributedDataParallel(net)),
        lambda net: FlexDDP(nn.Sequential(FlexDDP(net))),
        lambda net: DistributedDataParallel(FlexDDP(net))(batch()),
    ],
)
def test_a_model_wrapped_twice_is_an_error(wrap_twice):
    def body(rank, world):
        with pytest.raises(ValueError, match=r"wrapped twice.*flexreduce\.patch"):
            wrap_twice(Net())

    run_ranks(body)
