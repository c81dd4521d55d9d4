"""The default path overlaps, skips and keeps one copy, as `stats()` and the tensors show."""

import sys
from functools import partial

import pytest
import torch
from torch import nn

from flexreduce import FlexDDP
from support import cases, hard_cases
from support.cases import DEPTH, WIDTH, Case, Net, batch, block, mse
from support.oracle import Subject, check_case
from support.ranks import run_ranks

LAYER_BYTES = (WIDTH * WIDTH + WIDTH) * 8
NET_BYTES = (DEPTH + 2) * LAYER_BYTES
by_name = partial(pytest.mark.parametrize, "case", ids=lambda case: case.name)


# Several layers become ready only when one reentrant node ends.
ENDING_IN_ONE_NODE = [cases.reentrant_nested, hard_cases.custom_function_calls_backward]


@by_name(
    [
        cases.plain,
        cases.unused_always,
        cases.layerdrop,
        cases.task_head_per_rank,
        cases.reentrant_once,
        cases.reentrant_layerdrop,
        cases.reentrant_shared_layer,
        cases.reentrant_nested,
        cases.loss_on_hooked_activation,
        cases.two_forwards_reentrant_adapters,
        cases.accumulate,
        hard_cases.custom_function_calls_backward,
    ]
)
def test_buckets_leave_during_backward_and_need_no_repair(case, transport):
    for history in check_case(case, steps=10):
        for stats in history[3:]:
            assert stats.overlap_off is None
            # The first layer fills up to two buckets, and nothing comes after it. A round that has
            # to ask for its plan may get it at any time, and these backwards take microseconds.
            if stats.last.host_messages == 1 and case not in ENDING_IN_ONE_NODE:
                assert 0 < stats.last.buckets_launched - stats.last.buckets_launched_early <= 2
            assert stats.last.bytes_repaired == stats.last.late_gradients == 0


def test_a_bucket_has_left_before_the_first_layer_gets_its_gradient(transport):
    def body(rank, world):
        subject = Subject(rank, world)
        step = cases.reentrant_once.step
        subject.check_steps(3, step)
        subject.raw.zero_grad()
        with torch.profiler.profile() as profile:
            subject.run(step)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events]

    names = run_ranks(body)[0]
    last_checkpoint = len(names) - names[::-1].index("CheckpointFunctionBackward")
    assert names.index("flexreduce::open") < names.index("flexreduce::launch") < last_checkpoint
    assert names.index("flexreduce::close") > last_checkpoint


def test_a_steady_round_costs_one_host_message(transport):
    last = check_case(cases.unused_always, steps=8)[0][-1].last
    assert last.host_messages == 1
    assert (last.bytes_sent, last.bytes_skipped) == (NET_BYTES, 2 * LAYER_BYTES)


def test_only_gradients_that_some_rank_has_are_sent(transport):
    def step(model, raw, rank, step):
        mse(model(batch(), path=[(step + rank) % DEPTH])).backward()

    for stats in check_case(Case("one layer each", Net, step), steps=8)[0]:
        assert stats.last.bytes_sent == 4 * LAYER_BYTES
        assert stats.last.bytes_skipped == NET_BYTES - 4 * LAYER_BYTES
        assert stats.last.bytes_repaired == 0


def test_scattered_tiny_gradients_travel_in_one_collective(monkeypatch):
    class Scalars(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.ParameterList(torch.randn(4) for _ in range(300))

        def forward(self, chosen):
            return torch.stack([self.values[at] for at in chosen]).square().sum()

    def alternate(model, raw, rank, step):
        model(range(rank, 300, 3)).backward()

    def body(rank, world):
        subject = Subject(rank, world, Scalars, bucket_cap_mb=None)
        subject.check_steps(2, alternate)
        with torch.profiler.profile() as profile:
            subject.check_steps(1, alternate)
        return [event.name for event in profile.events() if event.name.startswith("c10d::")]

    monkeypatch.setenv("FLEXREDUCE_SHM", "0")
    assert run_ranks(body) == [["c10d::allreduce_"]] * 2


def test_a_late_gradient_is_repaired_and_counted(transport):
    histories = check_case(hard_cases.hook_runs_a_backward_on_a_sent_layer, steps=4)
    assert [history[3].last.late_gradients for history in histories] == [2, 0]
    assert [history[3].last.bytes_repaired for history in histories] == [LAYER_BYTES] * 2


def test_totals_add_up_the_rounds():
    history = check_case(cases.layerdrop)[0]
    assert history[-1].rounds == len(history)
    assert history[-1].total.bytes_sent == sum(stats.last.bytes_sent for stats in history)


@pytest.mark.parametrize("static_graph", [False, True])
def test_buckets_leave_between_the_models_own_collectives(static_graph, transport):
    def step(model, raw, rank, step):
        mse(model(batch(), run=lambda layer, x: cases.SharedScale.apply(layer(x)))).backward()

    stats = check_case(Case("shared scale", Net, step), static_graph=static_graph)[0][-1]
    assert stats.overlap_off is None and stats.last.host_messages == 1
    assert stats.last.buckets_launched_early >= stats.last.buckets_launched - 2 > 0
    assert stats.last.bytes_repaired == 0


@pytest.mark.parametrize("changes_at", [0, 12])
def test_buckets_follow_the_order_of_arrival(changes_at, transport):
    """Until they do, the first bucket holds the last gradient, and all leave after it."""

    def body(rank, world):
        layers = nn.ModuleList(block() for _ in range(12))
        model = FlexDDP(Backwards(layers), bucket_cap_mb=0.0005)
        for step in range(changes_at + 10):
            model.zero_grad()
            with torch.profiler.profile() as profile:
                model(batch(), is_reversed=step >= changes_at).sum().backward()
        starts = {}
        for event in profile.events():
            starts.setdefault(event.name, []).append(event.time_range.start)
        return sum(start < max(starts["TanhBackward0"]) for start in starts["flexreduce::launch"])

    assert min(run_ranks(body)) >= 5


class Backwards(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, is_reversed):
        for layer in reversed(self.layers) if is_reversed else self.layers:
            x = layer(x)
        return x


def test_gradients_live_in_the_bucket_and_outputs_are_not_cloned(transport):
    def body(rank, world):
        raw = nn.Sequential(*(block() for _ in range(4)))
        model = FlexDDP(raw, find_unused_parameters=True)
        inner, addresses = [], []
        raw.register_forward_hook(lambda module, inputs, output: inner.append(output))
        for _ in range(4):
            model.zero_grad()
            output = model(batch())
            assert output is inner[-1]
            output.sum().backward()
            addresses.append(sorted(p.grad.data_ptr() for p in raw.parameters()))
        assert addresses[-1] == addresses[-2]
        assert addresses[-1][-1] - addresses[-1][0] < sum(p.nbytes for p in raw.parameters())

    run_ranks(body)


def test_gradients_have_their_parameters_strides(transport):
    def body(rank, world):
        subject = Subject(rank, world, cases.channels_last_net)
        subject.check_steps(3, cases.channels_last.step)
        assert all(p.grad.stride() == p.stride() for p in subject.raw.parameters())

    run_ranks(body)


def test_no_python_runs_in_a_steady_backward(transport):
    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps()
        loss, files = mse(subject.model(batch())), set()
        sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
        loss.backward()
        sys.setprofile(None)
        # A wait of over 50 ms tells Python, which watches the clock.
        return {file for file in files if "flexreduce/" in file and "tests/" not in file}

    for files in run_ranks(body):
        assert not [file for file in files if not file.endswith("roll_call.py")]
