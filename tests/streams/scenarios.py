"""Each runs in two ranks on cards, and fails on a wrong gradient or a missing wait."""

import time

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from emulator.counters import assert_no_faults
from flexreduce import PeerBackwardError, accumulate
from streams.rig import DEPTH, Rig, card, on_stream, stream
from support.cases import no_sync

SIDE_STREAMS = (1, 2, 3, 4, 5, 6)


def dense(model, raw, rank, step):
    model().backward()


def changing(model, raw, rank, step):
    path = [0, *torch.randint(DEPTH, (4,)).tolist()]
    model(path, checkpointed=[2, 3]).backward()


def accumulating(model, raw, rank, step):
    with no_sync(model, raw):
        model().backward()
    model().backward()


@torch.enable_grad()
def add_late_gradient(stack):
    last = stack.layers[-1].weight
    stack.run_layer(
        DEPTH - 1, torch.ones(2, 8, dtype=last.dtype, device=last.device)
    ).sum().backward()


def late(model, raw, rank, step):
    model(in_backward=add_late_gradient).backward()


def scattered(model, raw, rank, step):
    model([0, 2, 4, 5 if rank else 1]).backward()


def looking_up(is_tied):
    def step_of(model, raw, rank, step):
        table = raw.table.weight
        words = torch.randint(len(table), (2, 4))
        # No layer runs on these streams, so only the lookups can tell the reducer of them.
        model(x=raw.look_up(7, words[0]) + raw.look_up(8, words[1]), is_tied=is_tied).backward()

    return step_of


def one_stream(rank, world):
    rig = Rig(rank, world)
    for step_of in (dense, changing, late):
        rig.check_steps(step_of)
    assert rig.model.stats().kernels == "cuda"


def side_streams(rank, world):
    rig = Rig(rank, world, SIDE_STREAMS)
    for step_of in (dense, accumulating, changing, late):
        rig.check_steps(step_of)
    assert rig.model.stats().last.bytes_repaired > 0


def second_round_of_a_weighted_step(rank, world):
    def step_of(model, raw, rank, step):
        for _ in [0] if model is raw else accumulate(model, [0]):
            model().backward()
            model().backward()
        if model is not raw:  # A divisor that is not the number of ranks rescales the first mean.
            for _ in accumulate(model, [0], weight=lambda _: 4):
                (0 * model()).backward()
                (0 * model([0])).backward()

    Rig(rank, world, SIDE_STREAMS).check_steps(step_of, count=3)


def cast_weights(rank, world):
    rig = Rig(rank, world, SIDE_STREAMS)
    rig.raw.dtype = rig.twin.dtype = torch.float32
    for step_of in (dense, accumulating, changing, late):
        rig.check_steps(step_of, tolerance=1e-5)


def late_plan(rank, world):
    """Rank 0 packs its buckets without a plan, and launches them from another stream."""

    def step_of(model, raw, rank, step):
        if rank == 1 and model is not raw:
            time.sleep(0.05)
        model([0, *range(1 + (rank + step) % 2, DEPTH, 2)]).backward()

    Rig(rank, world, SIDE_STREAMS).check_steps(step_of, 6)


def late_plan_after_no_sync(rank, world):
    """Autograd adds to the gradients of one bucket on two streams, and its pack follows both."""

    def step_of(model, raw, rank, step):
        path = [0, *([1 + step % 2] if rank else []), 3, 4, 5]
        with no_sync(model, raw):
            model(path).backward()
        if rank == 1 and model is not raw:
            time.sleep(0.2)
        model(path).backward()

    Rig(rank, world, SIDE_STREAMS).check_steps(step_of, 6)


def gathered_runs_and_broadcasts(rank, world):
    Rig(rank, world, SIDE_STREAMS, bucket_cap_mb=0.01).check_steps(scattered)


def embedding_rows(rank, world):
    for is_tied, as_bucket_view in [(False, True), (True, True), (False, False)]:
        rig = Rig(rank, world, SIDE_STREAMS, words=200, gradient_as_bucket_view=as_bucket_view)
        rig.check_steps(looking_up(is_tied))
        last = rig.model.stats().last
        assert last.host_messages == 2 and last.bytes_repaired == 0


def late_gradient_in_the_first_round(rank, world):
    Rig(rank, world, SIDE_STREAMS).check_steps(late, 2)


def gradients_kept_apart(rank, world):
    Rig(rank, world, SIDE_STREAMS, gradient_as_bucket_view=False).check_steps(dense)


def narrow_wire(rank, world):
    rig = Rig(rank, world, SIDE_STREAMS, reduce_dtype=torch.bfloat16)
    rig.check_steps(late, tolerance=0.02)


def new_layout(rank, world):
    rig = Rig(rank, world, gradient_as_bucket_view=False)
    with on_stream(7):  # The buckets are allocated there, and that stream hears no more of them.
        rig.model()
    rig.check_steps(lambda model, *_: model([0, 5, 1, 4, 2, 3]).backward())


def comm_hook(rank, world):
    rig = Rig(rank, world, SIDE_STREAMS)
    rig.model.register_comm_hook(rig.model.process_group, allreduce_hook)
    rig.check_steps(dense)


def failed_backward(rank, world):
    def late_then_failing(stack):
        add_late_gradient(stack)
        if rank == 1:
            raise torch.OutOfMemoryError("scripted")

    rig = Rig(rank, world, SIDE_STREAMS)
    rig.check_steps(dense, 3)
    loss = rig.model(in_backward=late_then_failing)
    with pytest.raises((PeerBackwardError, torch.OutOfMemoryError)), on_stream(7):
        loss.backward()
    rig.gradients()
    assert_no_faults()
    rig.raw.zero_grad()
    rig.check_steps(dense, 3)


def failure_after_the_last_bucket(rank, world):
    """The engine joins no stream after a failure, and no pack is left that would."""

    def run_out(_):
        raise torch.OutOfMemoryError("scripted")

    @torch.enable_grad()
    def unplanned_then_failing(_):
        with on_stream(SIDE_STREAMS[-1]):
            x = torch.ones(2, 8, dtype=torch.float64, device="cuda", requires_grad=True) * 1
            x.register_hook(run_out)
            loss = rig.raw.layers[-1](x).sum()
            loss.backward()

    def all_but_the_last_layer(model, raw, rank, step):
        model(range(DEPTH - 1)).backward()

    rig = Rig(rank, world, SIDE_STREAMS)
    rig.check_steps(all_but_the_last_layer)
    rows = torch.randn(4, 8, dtype=torch.float64, requires_grad=True) * 1
    rows.register_hook(unplanned_then_failing)
    with pytest.raises(torch.OutOfMemoryError):
        rig.model(range(DEPTH - 1), x=rows).backward()
    assert rig.gradients()[-2] is not None
    assert_no_faults()


def _read_on_a_side_stream_and_let_go(rig):
    rig.check_steps(dense, 2)
    for step in range(2):
        rig.run(dense, step)
        stream(7).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream(7)):  # Unlike `on_stream`, this is never joined again.
            for parameter in rig.raw.parameters():
                parameter.grad.sum()
                parameter.grad.record_stream(stream(7))
        rig.raw.zero_grad()
    assert_no_faults()


def recorded_gradient_whose_slot_is_reused(rank, world):
    _read_on_a_side_stream_and_let_go(Rig(rank, world))


def recorded_gradient_whose_bucket_is_freed(rank, world):
    rig = Rig(rank, world)
    rig.model._flex_options["lazy_bucket_allocation"] = True
    rig.model._update_process_group(rig.model.process_group)
    _read_on_a_side_stream_and_let_go(rig)


def several_devices(rank, world):
    home, other = card(0), card(1)
    rig = Rig(rank, world, places=[home, home, other, other, "cpu", home])
    for step_of in (dense, changing, late):
        rig.check_steps(step_of)
    rig.place([other, home, "cpu", other, home, other])
    rig.check_steps(changing)


ALL = [
    one_stream,
    side_streams,
    cast_weights,
    late_plan,
    late_plan_after_no_sync,
    gathered_runs_and_broadcasts,
    embedding_rows,
    late_gradient_in_the_first_round,
    gradients_kept_apart,
    narrow_wire,
    new_layout,
    comm_hook,
    failure_after_the_last_bucket,
    failed_backward,
    recorded_gradient_whose_slot_is_reused,
    recorded_gradient_whose_bucket_is_freed,
    several_devices,
    second_round_of_a_weighted_step,
]
