"""The features whose device path differs from their CPU path."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from flexreduce import FlexDDP
from gpu.devices import (
    CARDS,
    GLOO,
    TWO_RANKS,
    keep_stream_busy,
    needs_cuda,
    needs_two_cards,
    on,
    on_devices,
)
from support import cases
from support.cases import Net, batch, mse, random_layers, reentrant
from support.oracle import Subject, assert_gradients, mean_gradients, run_step, with_lazy_buckets

pytestmark = needs_cuda


def train_with_a_grad_scaler(rank, world):
    raw, scaler = Net(), torch.amp.GradScaler(init_scale=256)
    model, optimizer = FlexDDP(raw), torch.optim.SGD(raw.parameters(), lr=0.1)

    def step_of(model, raw, rank, step):
        with torch.autocast("cuda", torch.float16):
            loss = mse(model(batch(), path=random_layers(), run=reentrant).float())
        scaler.scale(loss * (1e9 if (rank, step) == (0, 2) else 1)).backward()

    for step in range(5):
        expected = mean_gradients(step_of, copy.deepcopy(raw), range(world), step)
        run_step(step_of, model, raw, rank, step)
        if step != 2:
            assert_gradients(raw, expected, tolerance=1e-3)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    model.check_replicas()
    return scaler.get_scale()


def test_autocast_with_a_grad_scaler():
    assert on_devices(train_with_a_grad_scaler, TWO_RANKS) == [128] * 2


def train_with_less_on_the_wire(rank, world):
    hooked, narrow = Subject(rank, world), Subject(rank, world, reduce_dtype=torch.bfloat16)
    hooked.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    for subject in (hooked, narrow):
        for step in range(4):
            subject.raw.zero_grad()
            subject.run(cases.reentrant_layerdrop.step, step)
            expected = subject.expected(cases.reentrant_layerdrop.step, step)
            assert_gradients(subject.raw, expected, tolerance=0.02)


def test_a_compressing_hook_and_a_narrow_reduce_dtype():
    on_devices(train_with_less_on_the_wire, TWO_RANKS)


def train_on_uneven_inputs(rank, world):
    for divides_by_all in (True, False):
        subject = Subject(rank, world)
        with subject.model.join(divide_by_initial_world_size=divides_by_all):
            for step in range(2 + 2 * rank):
                subject.raw.zero_grad()
                subject.run(cases.layerdrop.step, step)
                active = [each for each in range(world) if step < 2 + 2 * each]
                divisor = world if divides_by_all else len(active)
                expected = subject.expected(
                    cases.layerdrop.step, step, ranks=active, divisor=divisor
                )
                assert_gradients(subject.raw, expected)


def test_join_with_both_divisors():
    on_devices(train_on_uneven_inputs, TWO_RANKS)


def train_with_sync_batch_norm(rank, world):
    """The oracle is plain BatchNorm on all ranks' rows. The layers after it differ by rank."""
    torch.set_default_dtype(torch.float64)
    twin = nn.ModuleList([nn.Sequential(cases.block(), nn.BatchNorm1d(8)), Net()])
    raw = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin))
    raw.forward = lambda x, path: raw[1](raw[0](x), path=path)
    model = FlexDDP(raw, bucket_cap_mb=0.001)
    for _ in range(4):
        twin.zero_grad()
        raw.zero_grad()
        rows, paths = torch.randn(world, 4, 8), [random_layers() for _ in range(world)]
        normed = twin[0](rows.flatten(0, 1)).view_as(rows)
        losses = [
            twin[1](x, path=path).square().mean() for x, path in zip(normed, paths, strict=True)
        ]
        (sum(losses) / world).backward()
        model(rows[rank], paths[rank]).square().mean().backward()
        expected = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
        assert_gradients(raw, expected)


def test_sync_batch_norm_under_a_changing_graph():
    on_devices(train_with_sync_batch_norm, TWO_RANKS)


def train_spread_over_devices(other, rank, world):
    def spread():
        net = Net()
        net.layers[2:].to(other)
        return net

    def where_it_lives(layer, x):
        return layer(x.to(layer[0].weight.device)).to(x.device)

    def step_of(model, raw, rank, step):
        mse(model(batch(), path=random_layers(), run=where_it_lives)).backward()

    Subject(rank, world, spread).check_steps(8, step_of)


@on(TWO_RANKS, GLOO)
def test_a_module_partly_on_the_cpu(setup):
    on_devices(partial(train_spread_over_devices, "cpu"), setup)


def train_on_a_bound_group(rank, world):
    """From torch 2.15 every NCCL group is bound to one card, and refuses tensors on any other."""
    dist.group.WORLD.bound_device_id = home = torch.get_default_device()
    neighbour = torch.device(home.type, (home.index + 1) % CARDS)
    train_spread_over_devices(neighbour, rank, world)


@needs_two_cards
def test_a_module_on_two_cards():
    on_devices(train_on_a_bound_group, TWO_RANKS)


def train_with_lazy_buckets(rank, world):
    def ballasted():
        net = Net()
        net.ballast = nn.Parameter(torch.zeros(1 << 20))
        return net

    def step_of(model, raw, rank, step):
        for _ in range(2):
            loss = mse(model(batch(), path=random_layers() * 2, run=reentrant))
            (loss + rank * raw.ballast.sum()).backward()

    subject = Subject(rank, world, ballasted, with_lazy_buckets)
    subject.check_steps(6, step_of)
    with_gradients = torch.cuda.memory_allocated()
    subject.raw.zero_grad()
    return (with_gradients - torch.cuda.memory_allocated()) / subject.raw.ballast.nbytes


def test_lazy_buckets_are_exact_and_freed_with_the_gradients():
    assert min(on_devices(train_with_lazy_buckets, TWO_RANKS)) >= 1


def finalize_on_another_stream(rank, world):
    """This calls the reducer as torch 2.16's `finalize_backward` does, so it runs on any torch."""
    subject, side = Subject(rank, world), torch.Stream()
    subject.check_steps()
    subject.model.reducer._set_manual_finalization_required(True)
    subject.raw.zero_grad()
    expected = subject.expected(step=3)
    torch.accelerator.current_stream().synchronize()
    for _ in range(10):
        keep_stream_busy()
    subject.run(step=3)
    with side:
        subject.model.reducer._finalize_backward_manual()
        copies = [parameter.grad.clone() for parameter in subject.raw.parameters()]
    side.synchronize()
    for parameter, gradient in zip(subject.twin.parameters(), copies, strict=True):
        parameter.grad = gradient
    assert_gradients(subject.twin, expected)
    torch.accelerator.current_stream().synchronize()


def test_manual_finalization_orders_the_stream_that_calls_it():
    on_devices(finalize_on_another_stream, TWO_RANKS)
