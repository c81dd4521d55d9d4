"""What only a model of time shows. The modelled time does not depend on the machine's load."""

import time
from functools import partial

import pytest
import torch
from torch import nn

from emulator.counters import count, needs_emulator
from flexreduce import FlexDDP, fully_shard
from gpu.devices import Setup, on_devices
from sharded.oracle import needs_support

pytestmark = needs_emulator
WIDTH = 2048
LAYER_BYTES = 4 * WIDTH**2


class Layers(nn.ModuleList):
    def __init__(self, depth):
        super().__init__(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))

    def forward(self, path, rows=4096):
        x = torch.empty(rows, WIDTH)
        for index in path:
            x = self[index](x)
        return x.sum()


def time_steps_with_a_late_host(rank, world):
    """The model leaves out a host's real time, so a late host must not change the result."""
    model, times = FlexDDP(Layers(16), bucket_cap_mb=32), []
    for step, late_rank in enumerate([None] * 4 + [None, 0, 1]):
        model.zero_grad()
        torch.distributed.barrier()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        loss = model([index for index in range(16) if index != (step + rank) % 4])
        time.sleep(0.5 * (rank == late_rank))
        loss.backward()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return times[-3:]


def test_a_late_host_costs_no_overlap():
    link = {"EMULATOR_LINK": "pcie"}
    times, _ = on_devices(time_steps_with_a_late_host, Setup("nccl", 2), link)
    assert max(times) < 1.03 * min(times), times


def count_calls_and_bytes(path_of, rank, world):
    model = FlexDDP(Layers(32))
    for _ in range(4):
        model.zero_grad()
        calls, sent = count("collectives"), count("bytes sent")
        model(path_of(rank)).backward()
    return count("collectives") - calls, (count("bytes sent") - sent) / LAYER_BYTES


def every_layer(rank):
    return range(32)


def layers_of_its_own(rank):
    return range(8 * rank, 8 * rank + 8)


@pytest.mark.parametrize("link", ["nvlink", "pcie"])
def test_a_known_link_needs_fewer_calls_than_ddps_buckets(link):
    body = partial(count_calls_and_bytes, every_layer)
    (calls, layers_sent), _ = on_devices(body, Setup("nccl", 2), {"EMULATOR_LINK": link})
    assert calls <= 10 and layers_sent == 32


@pytest.mark.parametrize(("link", "world", "pays"), [("pcie", 4, True), ("nvlink", 2, False)])
def test_one_holder_broadcasts_only_where_that_pays(link, world, pays):
    body = partial(count_calls_and_bytes, layers_of_its_own)
    (_, layers_sent), *_ = on_devices(body, Setup("nccl", world), {"EMULATOR_LINK": link})
    assert layers_sent == 8 * (world - 1) * (1 if pays else 2)


def peak_by_micro_batches(rank, world):
    model, peaks = FlexDDP(Layers(32)), []
    for micro_batches in (1, 1, 1, 3):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(micro_batches - 1):
            with model.no_sync():
                model(range(32)).backward()
        model(range(32)).backward()
        model.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated() / LAYER_BYTES)
    return peaks[-1] - peaks[-2]


def test_accumulating_keeps_one_copy_of_the_gradients():
    assert max(on_devices(peak_by_micro_batches, Setup("nccl", 2), {"EMULATOR_LINK": "nvlink"})) < 2


def time_sharded_halves(rank, world):
    """Each rank runs its own half of the layers: first with FSDP2's buffers, and then with more."""
    from flexreduce.sharded import _lookahead

    model, times = Layers(8), []
    for unit in [*model, model]:
        fully_shard(unit, reshard_after_forward=False)
    for steps in (0, _lookahead._STEPS_REMEMBERED):
        _lookahead._STEPS_REMEMBERED = steps
        for _ in range(3):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            model(range(4 * rank, 4 * rank + 4), rows=16384).backward()
            end.record()
            end.synchronize()
            model.zero_grad()
        times.append(start.elapsed_time(end))
    return times


@needs_support
def test_sharded_ranks_do_not_wait_for_each_other_at_every_unit():
    link = {"EMULATOR_LINK": "nvlink"}
    (in_step, apart), _ = on_devices(time_sharded_halves, Setup("nccl", 2), link)
    assert apart < 0.85 * in_step
