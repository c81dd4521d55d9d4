"""fully_shard on a device: the scenarios of the CPU tests, and the order of its streams."""

from functools import partial

import pytest
import torch
import torch.distributed._symmetric_memory as symmetric_memory

from emulator.counters import assert_no_faults
from gpu.devices import TWO_RANKS, Setup, host_never_waits, keep_stream_busy, needs_cuda, on_devices
from sharded import oracle
from sharded.models import Stack
from sharded.scenarios import SCENARIOS
from sharded.test_outdated_state import UPDATES, update_after_a_forward
from support.cases import DEPTH, batch
from support.faults import listen_to_log

pytestmark = [needs_cuda, oracle.needs_support]


def run_scenarios(rank, world):
    for scenario in (each for each, ranks in SCENARIOS.items() if ranks == world):
        scenario()
        assert_no_faults(f"in {scenario.__name__}")


@pytest.mark.parametrize("world", [2, 4])
def test_sharded_scenarios(world):
    on_devices(run_scenarios, Setup("nccl", world), deadline=300)


def serve_between_updates(rank, world):
    """Rank 1 never runs the teacher, whose weights change just before and after it serves them."""
    teacher, bare = oracle.twins(Stack, reshard_after_forward=True)
    student, _ = oracle.twins(Stack)
    x, outputs = batch(), []
    with torch.no_grad():
        for _ in range(3):
            keep_stream_busy()
            for param in teacher.parameters():
                param.mul_(1.1)
            if rank == 0:
                outputs.append(teacher(x))
            else:
                student(x, [])
        for output in outputs:
            for param in bare.parameters():
                param.mul_(1.1)
            oracle.assert_close(output, bare(x), "the teacher's output")


def test_shards_that_are_served_are_ordered_with_updates():
    on_devices(serve_between_updates, TWO_RANKS)


def update_in_every_way(rank, world):
    for update in UPDATES:
        update_after_a_forward("no resharding", update, rank, world)


def test_an_update_outdates_the_gathered_weights():
    on_devices(update_in_every_way, TWO_RANKS)


def train_without_synchronising(step, rank, world):
    model, _ = oracle.twins(Stack)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    oracle.backward(model(batch()))  # Connecting reads from the device.
    with host_never_waits():
        for number in range(5):
            step(model, rank, number)
            optimizer.step()
            optimizer.zero_grad()


def dense(model, rank, step):
    oracle.backward(model(batch(), range(DEPTH)))


def alternating(model, rank, step):
    oracle.backward(model(batch(), range((rank + step) % 2, DEPTH, 1 + rank)))


@pytest.mark.parametrize("step", [dense, alternating])
def test_the_host_never_waits_for_the_device(step):
    on_devices(partial(train_without_synchronising, step), TWO_RANKS)


def train_in_symmetric_memory(rank, world):
    """NCCL's symmetric memory is replaced by a pool that only checks what it would require."""
    pool, blocks, buffers = torch.cuda.MemPool(), {}, []

    def rendezvous(tensor, group):
        buffers.append((blocks.setdefault(tensor.data_ptr(), len(blocks)), tensor.nbytes))

    symmetric_memory.set_backend = lambda _: None
    symmetric_memory.get_mem_pool = lambda _: pool
    symmetric_memory.rendezvous = rendezvous
    model, bare = oracle.twins(Stack)
    for unit in [*model.layers, model]:
        unit.set_symm_mem_for_comm()
    log = listen_to_log()
    oracle.compare(model, bare, lambda model, *_: oracle.backward(model(batch())))
    assert len(buffers) > 4 * DEPTH and not log
    oracle.compare(model, bare, uneven)
    return buffers, log


def uneven(model, rank, step):
    return oracle.backward(model(batch(), [0, 1, 3] if rank else range(DEPTH)))


def test_symmetric_memory_is_used_only_while_all_ranks_use_it_alike():
    (first, warnings), (second, nothing) = on_devices(train_in_symmetric_memory, TWO_RANKS)
    assert first == second
    assert len(warnings) == 1 and "set_symm_mem_for_comm" in warnings[0] and not nothing
