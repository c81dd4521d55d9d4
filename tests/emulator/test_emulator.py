"""The emulator catches planted faults, passes those programs once mended, and runs native DDP."""

import copy
import ctypes
import sys
import time
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from emulator.counters import count, needs_emulator
from gpu.devices import ONE_RANK, TWO_RANKS, keep_stream_busy, on_devices
from sharded import oracle
from sharded.models import Stack
from support.cases import DEPTH, batch
from support.launch import ROOT, run
from support.oracle import Subject

pytestmark = needs_emulator


@pytest.fixture
def report_of(tmp_path):
    """Runs ranks that must be at fault, and keeps their report from failing the whole run."""

    def run_and_read(body, setup=ONE_RANK):
        with pytest.raises(AssertionError):
            on_devices(body, setup, {"EMULATOR_FAULTS": str(tmp_path / "faults")})
        return (tmp_path / "faults").read_text()

    return run_and_read


def read_after_write(is_mended, rank, world):
    values, side = torch.ones(4), torch.cuda.Stream()
    if is_mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()


def write_after_read(is_mended, rank, world):
    values, side = torch.ones(4), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if is_mended:
        side.synchronize()
    values[3:].zero_()


def reuse_of_a_freed_block(is_mended, rank, world):
    values, side = torch.ones(4), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if is_mended:
        values.record_stream(side)
    del values
    torch.zeros(4)


def read_of_a_collective(is_mended, rank, world):
    values = torch.ones(4)
    work = dist.all_reduce(values, async_op=True)
    if is_mended:
        work.wait()
    values.sum()


def race_in_a_replay(is_mended, rank, world):
    values, side = torch.ones(4), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        values.add_(1)
        if is_mended:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            values.mul_(2)
        main.wait_stream(side)
    graph.replay()


@pytest.mark.parametrize(
    "program",
    [
        read_after_write,
        write_after_read,
        reuse_of_a_freed_block,
        read_of_a_collective,
        race_in_a_replay,
    ],
)
def test_a_race_is_caught(program, report_of):
    assert "race: " in report_of(partial(program, False))
    on_devices(partial(program, True))


def other_size(rank):
    dist.all_reduce(torch.ones(4 + rank))


def other_type(rank):
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))


def other_kind(rank):
    dist.broadcast(torch.ones(4), 0) if rank else dist.all_reduce(torch.ones(4))


def other_root(rank):
    dist.broadcast(torch.ones(4), rank)


def issue_and_wait(collective, rank, world):
    collective(rank)
    torch.cuda.synchronize()


@pytest.mark.parametrize("collective", [other_size, other_type, other_kind, other_root])
def test_collectives_that_do_not_match_are_caught(collective, report_of):
    assert "mismatch" in report_of(partial(issue_and_wait, collective), TWO_RANKS)


def read_on_the_host(rank, world):
    ctypes.c_float.from_address(torch.ones(4).data_ptr()).value  # noqa: B018


def test_the_host_cannot_read_device_memory():
    with pytest.raises(AssertionError, match="rank 0: died"):
        on_devices(read_on_the_host)


def use_memory_carelessly(rank, world):
    assert torch.empty(4).isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4) + torch.ones(4, device="cpu")


def test_fresh_memory_is_nan_and_devices_do_not_mix():
    on_devices(use_memory_carelessly)


def wait_for_a_late_peer(rank, world):
    dist.all_reduce(values := torch.ones(4))
    torch.cuda.synchronize()
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["rank 0 has looked"])
    waits = count("host waits")
    dist.all_reduce(values)
    if rank == 0:
        time.sleep(0.2)
        assert not torch.cuda.current_stream().query() and count("host waits") == waits
        store.set("rank 0 has looked", "")
    return values.tolist()


def test_a_collective_holds_its_stream_and_not_its_host():
    assert on_devices(wait_for_a_late_peer, TWO_RANKS) == [[4] * 4] * 2


def replay_with_new_inputs(rank, world):
    values = torch.zeros(100)
    dist.all_reduce(values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total, noise = values * 2, torch.rand(100)
        dist.all_reduce(total)
    # torch 2.11 writes the graph's seed on the capturing stream, and again on the replaying one.
    torch.cuda.synchronize()
    seen = []
    for step in range(3):
        values.fill_(step + rank)
        graph.replay()
        assert total.eq(4 * step + 2).all()
        seen.append(noise[0].item())
    assert len(set(seen)) == 3


def test_a_replay_reads_new_inputs_and_draws_new_numbers():
    on_devices(replay_with_new_inputs, TWO_RANKS)


def read_a_value(event):
    torch.ones(()).item()


def synchronise_the_device(event):
    torch.cuda.synchronize()


def query_an_earlier_event(event):
    event.query()


def wait_for_an_earlier_event(event):
    event.wait()


def leave_a_stream_unjoined(event):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ones(4)


def capture_of(call, rank, world):
    event = torch.cuda.current_stream().record_event()
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(event)


@pytest.mark.parametrize(
    "call",
    [
        read_a_value,
        synchronise_the_device,
        query_an_earlier_event,
        wait_for_an_earlier_event,
        leave_a_stream_unjoined,
    ],
)
def test_what_a_capture_forbids_is_caught(call, report_of):
    assert "capture: " in report_of(partial(capture_of, call))


def train_a_sparse_table(rank, world):
    on_cpu = nn.Embedding(9, 3, sparse=True, device="cpu")
    on_card = copy.deepcopy(on_cpu).cuda()
    for table in (on_cpu, on_card):
        for words in ([1, 4, 1], [4, 7]):
            table(torch.tensor(words, device=table.weight.device)).square().sum().backward()
    assert on_card.weight.grad.is_sparse and on_card.weight.grad.is_cuda
    torch.testing.assert_close(on_card.weight.grad.coalesce().cpu(), on_cpu.weight.grad.coalesce())


def test_sparse_gradients_are_those_of_the_cpu():
    on_devices(train_a_sparse_table)


def time_a_large_all_reduce(rank, world):
    values = torch.empty(10**9)
    dist.all_reduce(values[:1])
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    sent = count("bytes sent")
    start.record()
    dist.all_reduce(values)
    end.record()
    end.synchronize()
    return start.elapsed_time(end), count("bytes sent") - sent


def test_modelled_time_follows_the_link():
    (fast, sent), (slow, _) = (
        on_devices(time_a_large_all_reduce, TWO_RANKS, {"EMULATOR_LINK": link})[0]
        for link in ("nvlink", "ethernet")
    )
    assert sent == 4 * 10**9 and slow == pytest.approx(400, rel=0.01) and 5 < fast < 20


def train_under_native_ddp(rank, world):
    Subject(rank, world, wrapper=DistributedDataParallel).check_steps()


def test_native_ddp_passes():
    on_devices(train_under_native_ddp, TWO_RANKS)


def dense(model, rank, step):
    return oracle.backward(model(batch(), range(DEPTH)))


def train_under_fsdp2(rank, world):
    torch.set_default_dtype(torch.float64)
    model, mesh = copy.deepcopy(bare := Stack()), oracle.device_mesh()
    for unit in [*model.layers, model]:
        fully_shard(unit, mesh=mesh)
    oracle.compare(model, bare, dense)


def test_fsdp2_passes():
    on_devices(train_under_fsdp2, TWO_RANKS)


def busy_stream_is_not_done(rank, world):
    for _ in range(50):
        keep_stream_busy()
    assert not torch.cuda.current_stream().query()


def test_the_host_runs_ahead_of_a_busy_stream():
    on_devices(busy_stream_is_not_done)


RACE = "import emulator.test_emulator as each; each.read_after_write(False, 0, 1)"


def test_run_fails_on_a_fault_although_its_command_succeeds():
    program = f"import torch; torch.set_default_device('cuda'); {RACE}"
    output = run(ROOT / "tests/emulator/run", sys.executable, "-c", program, succeeds=False)
    assert "The emulator reported:" in output and "Traceback" not in output
    run(ROOT / "tests/emulator/run", "true")
    run(ROOT / "tests/emulator/run", "false", succeeds=False)
