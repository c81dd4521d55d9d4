"""A rank is lost while its peers' hosts are blocked behind the device, with torch's watchdog on."""

import itertools
import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from flexreduce import FlexDDP, RankLostError
from gpu.devices import TWO_RANKS, Setup, needs_cuda, on_devices
from sharded import oracle
from sharded.models import Stack
from support.cases import batch, mse
from support.faults import listen_to_log
from support.oracle import Subject

pytestmark = needs_cuda
TIMEOUT = 12  # Of the group.


def stall():
    time.sleep(1000)


def die():
    os._exit(1)


def shorten_timeout():
    """Only once the ranks are up, since starting CUDA can take longer than this."""
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))


def run_layer(model, where, fault, layer, x):
    """Rank 1 is lost halfway through the pass. From there on, the others read from the device."""

    def interrupt(tensor):
        if dist.get_rank() == 1 and layer is model.layers[2]:
            fault()
        tensor.sum().item()

    if where == "forward":
        interrupt(x)
    else:
        x.register_hook(interrupt)
    return layer(x)


def assert_rank_1_is_named(fault, step):
    if fault is stall:
        shorten_timeout()
    words = "rank 1 is gone" if fault is die else "timeout: rank 1 has not reached round 6"
    started = time.monotonic()
    with pytest.raises(RankLostError, match=words):
        step()
    assert fault is stall or time.monotonic() - started < 30
    with pytest.raises(RankLostError, match="cannot go on"):
        step()
    assert torch.ones(()).item() == 1


def lose_a_replica(fault, reads_device, rank, world):
    subject, log = Subject(rank, world, stall_seconds=6), listen_to_log()
    subject.check_steps(5)  # The plan now stands, so buckets leave before the hosts meet.
    subject.raw.zero_grad()

    def wait_for_buckets(_):
        if rank == 1:
            fault()
        if reads_device:
            torch.cuda.synchronize()

    def step():
        x = batch().requires_grad_()
        # Rank 1 stops before it has launched a bucket, and the others once they have launched all.
        output = subject.model(x)
        (output if rank == 1 else x).register_hook(wait_for_buckets)
        mse(output).backward()

    assert_rank_1_is_named(fault, step)
    assert fault is die or sum("has waited 6 s" in line for line in log) == 1, log


@pytest.mark.parametrize(
    ("fault", "reads_device", "world"), [(stall, False, 2), (stall, True, 3), (die, True, 6)]
)
def test_a_lost_replica_is_named(fault, reads_device, world):
    body = partial(lose_a_replica, fault, reads_device)
    on_devices(body, Setup("nccl", world), never_return=[1])


def as_it_is(model):
    pass


def gather_asynchronously(model):
    model._set_unshard_async_op(True)


def reduce_on_a_separate_group(model):
    model.set_separate_reduce_scatter_group()


def lose_a_shard(fault, where, configure, replicas, rank, world):
    model, _ = oracle.twins(Stack, mesh=oracle.device_mesh(replicas))
    configure(model)
    for _ in range(5):
        oracle.backward(model(batch()))
    call = partial(run_layer, model, where, fault)
    assert_rank_1_is_named(fault, lambda: oracle.backward(model(batch(), call=call)))


@oracle.needs_support
@pytest.mark.parametrize(
    ("fault", "where", "configure", "world", "replicas"),
    [
        (stall, "forward", as_it_is, 2, None),
        (stall, "forward", gather_asynchronously, 2, None),
        (die, "forward", as_it_is, 3, None),
        (die, "backward", reduce_on_a_separate_group, 2, None),
        (die, "backward", as_it_is, 4, 2),
    ],
)
def test_a_rank_lost_in_a_planned_pass_is_named(fault, where, configure, world, replicas):
    body = partial(lose_a_shard, fault, where, configure, replicas)
    on_devices(body, Setup("nccl", world), never_return=[1])


def run_out_of_memory_for_a_gather(rank, world):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("scripted")

    model, _ = oracle.twins(Stack)
    for _ in range(3):
        oracle.backward(model(batch()))
    error, words = RankLostError, "rank 1 stopped while synchronising: OutOfMemoryError"
    if rank == 1:
        model.layers[2]._get_fsdp_state()._fsdp_param_group._all_gather_comm.allocate = run_out
        error, words = torch.OutOfMemoryError, "scripted"
    with pytest.raises(error, match=words):
        model(batch())


@oracle.needs_support
def test_running_out_of_memory_for_a_gather_ends_the_job_by_name():
    on_devices(run_out_of_memory_for_a_gather, TWO_RANKS)


def send_from_step_6(is_misordered, rank, world):
    """If misordered, rank 0 sends after its first buckets, and rank 1 receives before its own."""

    def communicate(gradient):
        scale = torch.ones(1, device=gradient.device)
        dist.recv(scale, 0) if rank == 1 else dist.send(scale, 1)
        return gradient * scale

    def step_of(model, raw, rank, step):
        def run(layer, x):
            if model is not raw and layer is raw.layers[3 if is_misordered and rank else 0]:
                x.register_hook(communicate)
            return layer(x)

        mse(model(batch(), run=run)).backward()

    spare, subject = dist.new_group(), Subject(rank, world, stall_seconds=4)
    communicate(torch.ones(1))  # NCCL connects two ranks when they first talk.
    subject.check_steps(5)
    try:
        subject.check_steps(2, step_of)
        outcome = "exact"
    except RankLostError as error:
        outcome = str(error)
    dist.all_gather_object(everyones := [None] * world, outcome, spare)
    return everyones


def test_a_new_send_in_backward_is_exact_where_the_order_matches():
    assert on_devices(partial(send_from_step_6, False), TWO_RANKS)[0] == ["exact"] * 2


def test_a_new_send_in_backward_that_deadlocks_is_named():
    """Up to torch 2.14 sends have a communicator of their own, and there is no deadlock."""
    expected = (
        "deadlocked in round 6. Backward had a send" if torch.__version__ >= "2.15" else "exact"
    )
    for outcome in on_devices(partial(send_from_step_6, True), TWO_RANKS)[0]:
        assert expected in outcome


def go_on_after_a_death(rank, world):
    def die_on_rank_2(layer, x):
        if rank == 2 and layer is model.layers[2]:
            x.register_hook(lambda _: die())
        return layer(x)

    pair, (model, _) = dist.new_group([0, 1]), oracle.twins(Stack)
    with pytest.raises(RankLostError, match="rank 2 is gone"):
        oracle.backward(model(batch(), call=die_on_rank_2))
    time.sleep(6 * rank)  # Rank 0's collective is then in flight for longer than an abort takes.
    dist.all_reduce(total := torch.ones(()), group=pair)
    assert total.item() == 2


def go_on_after_a_part_of_a_unit(rank, world):
    pair = dist.new_group([0, 1])
    model, _ = oracle.twins(Stack, units=lambda model: [list(model.layers[2:])])
    oracle.backward(model(batch()))
    with torch.no_grad():
        model.layers[2](batch()).sum().item()
    if rank == 2:
        time.sleep(0.5)
        die()
    time.sleep(6 * rank)
    value = torch.full((), float(rank))
    dist.send(value, 0, pair) if rank else dist.recv(value, 1, pair)
    assert value.item() == 1


@oracle.needs_support
@pytest.mark.parametrize("body", [go_on_after_a_death, go_on_after_a_part_of_a_unit])
def test_nothing_is_aborted_outside_a_pass(body):
    on_devices(body, Setup("nccl", 3), never_return=[2])


def with_hook(action):
    def step_of(model, raw, rank, step):
        x = batch().requires_grad_()
        if model is not raw:
            x.register_hook(lambda _: action())
        mse(model(x)).backward()

    return step_of


def wait_for_a_slow_outsider(rank, world):
    """The outsider's group has a long timeout, and the group that is used last has a short one."""
    replicas, patient = dist.new_group([0, 1]), dist.new_group()
    brief = dist.new_group(timeout=timedelta(seconds=5))
    value = torch.ones(())

    def communicate():
        works = [
            dist.all_reduce(value.clone(), group=each, async_op=True) for each in (patient, brief)
        ]
        for work in works:
            work.wait()

    for group in (patient, brief):
        dist.all_reduce(value, group=group)
    if rank == 2:
        dist.all_reduce(value.clone(), group=brief, async_op=True)
        time.sleep(8)
        return dist.all_reduce(value, group=patient)
    subject = Subject(rank, 2, process_group=replicas, stall_seconds=2)
    subject.check_steps(5)
    return subject.check_steps(1, with_hook(communicate))


def test_a_slow_rank_outside_the_group_is_waited_for():
    on_devices(wait_for_a_slow_outsider, Setup("nccl", 3))


def capture_in_backward(rank, world):
    def capture():
        value = torch.ones((), device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            dist.all_reduce(value)
            time.sleep(1)

    Subject(rank, world).check_steps(1, with_hook(capture))


def test_a_capture_inside_backward_is_not_spoiled():
    on_devices(capture_in_backward, TWO_RANKS)


def keep_launching(groups):
    """They never wait for the dead rank, so the abort finds the host in the middle of a launch."""
    value = torch.ones((), device="cuda")
    for group in itertools.cycle(groups):
        dist.all_reduce(value, group=group)


def trip_over_the_output(groups):
    dist.all_reduce(value := torch.ones((), device="cuda"))
    raise IndexError(value.item())


def go_on_through_an_abort(action, is_sharded, rank, world):
    def call(layer, x):
        if layer is raw.layers[1]:
            x.register_hook(lambda _: die() if rank == 1 else action(own_groups))
        return layer(x)

    own_groups = [dist.new_subgroups(1)[0] for _ in range(4)]
    if is_sharded:
        model = raw = oracle.twins(Stack)[0]
    else:
        model = FlexDDP(raw := Stack())
    oracle.backward(model(batch()))
    with pytest.raises(RankLostError, match="rank 1 is gone") as raised:
        oracle.backward(model(batch(), call=call))
    assert is_sharded or raised.value.__cause__


@pytest.mark.parametrize(
    ("action", "is_sharded"),
    [
        (keep_launching, False),
        (trip_over_the_output, False),
        pytest.param(keep_launching, True, marks=oracle.needs_support),
    ],
)
def test_what_the_model_raises_after_an_abort_names_the_lost_rank(action, is_sharded):
    on_devices(partial(go_on_through_an_abort, action, is_sharded), TWO_RANKS, never_return=[1])
