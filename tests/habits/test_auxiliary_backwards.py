"""After the main backward, another one trains what the first left out."""

import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from combinations.steps import (
    OUT_OF_MEMORY,
    Stack,
    bare,
    batch,
    fail,
    in_backward,
    inserted,
    is_wrapper,
    no_sync,
    require_exact,
    run_scenario,
    scenario,
    train,
    uneven,
)
from flexreduce import PeerBackwardError, SyncError
from support.faults import our_warnings

TRUNK = (0, 1, 2, 3)
LAYER_BYTES = 72 * 8


def main(model, index):
    features = model(batch(index), TRUNK)
    features.square().sum().backward()
    return features.detach()


def probe(model, features, layer=4):
    bare(model).layers[layer](features).square().sum().backward()


def one_probe(model, index):
    probe(model, main(model, index))


def two_probes(model, index):
    features = main(model, index)
    with torch.no_grad():
        for _ in range(index):
            model(features)
    probe(model, features)
    probe(model, features, 5)


def a_probe_for_each_rank(model, index):
    probe(model, main(model, index), 4 + index % 2)


def checkpointed_probe(model, index):
    features = main(model, index).requires_grad_()
    checkpoint(bare(model).layers[4], features, use_reentrant=True).square().sum().backward()


def accumulated_probe(model, index):
    with no_sync(model):
        one_probe(model, index + 10)
    one_probe(model, index)


def one_rank_skips_the_probe(model, index):
    features = main(model, index)
    if index != 1:
        probe(model, features)
    elif is_wrapper(model):
        model.sync_gradients()


def one_rank_skips_the_main_backward(model, index):
    if index != 1:
        main(model, index)
    elif is_wrapper(model):
        model.sync_gradients()
    probe(model, batch(index))


STEPS = [
    *(one_probe, two_probes, a_probe_for_each_rank, checkpointed_probe, accumulated_probe),
    *(one_rank_skips_the_probe, one_rank_skips_the_main_backward),
]


@pytest.mark.parametrize("extra", ["nothing", "buffers", "comm hook", "another wrapper"])
def test_the_layers_that_were_left_out_are_averaged(extra, transport):
    def body(rank):
        model = rank.wrap(Stack(buffers=extra == "buffers"))
        if extra == "comm hook":
            model.register_comm_hook(None, allreduce_hook)
        others = [rank.wrap(Stack())] if extra == "another wrapper" else []
        with our_warnings() as texts:
            for step in STEPS:
                for _ in range(4):
                    train(rank, model, step)
                for other in others:
                    train(rank, other)
        assert not texts

    run_scenario(body, world=3)


@scenario()
def test_gradients_that_were_zeroed_in_place_do_not_count_as_used(rank):
    model = rank.wrap(Stack())
    for _ in range(4):
        model.zero_grad(set_to_none=False)
        one_probe(model, rank.index)
        require_exact(model, one_probe, range(rank.world))


def test_the_main_gradients_do_not_travel_twice(monkeypatch):
    def body(rank):
        model = rank.wrap(Stack())
        for _ in range(4):
            train(rank, model, one_probe)
        assert model.stats().last.bytes_sent == LAYER_BYTES
        assert "outside the wrapper" in model.stats().overlap_off

    monkeypatch.setenv("FLEXREDUCE_SHM", "0")
    run_scenario(body)


@pytest.mark.parametrize("by_initial", [True, False])
@pytest.mark.parametrize("step", [two_probes, accumulated_probe, one_rank_skips_the_probe])
def test_joined_ranks_shrink_no_gradient_twice(step, by_initial, transport):
    def body(rank):
        model = rank.wrap(Stack())
        with model.join(divide_by_initial_world_size=by_initial):
            for active in uneven(rank, [4, 3, 1]):
                train(rank, model, step, active, rank.world if by_initial else len(active))

    run_scenario(body, world=3)


@pytest.mark.parametrize("why", ["find_unused_parameters", "no_sync", "a used layer", "no forward"])
def test_any_other_backward_stays_local(why):
    def body(rank):
        model = rank.wrap(Stack(), find_unused_parameters=why == "find_unused_parameters")
        twin = copy.deepcopy(model.module)
        if why != "no forward":
            main(model, rank.index)
        path = (3, 4) if why == "a used layer" else (4,)
        if rank.index == 1:
            with no_sync(model if why == "no_sync" else None):
                model.module(batch(1), path).sum().backward()
            twin(batch(1), path).sum().backward()
            assert torch.equal(model.module.layers[4].weight.grad, twin.layers[4].weight.grad)
        train(rank, model)

    run_scenario(body)


@scenario()
def test_a_layer_that_another_rank_used_counts_as_used(rank):
    model = rank.wrap(Stack())
    model(batch(rank.index), (0, 4) if rank.index == 0 else (0,)).sum().backward()
    if rank.index == 1:
        probe(model, batch(1))
    assert model.stats().rounds == 1
    train(rank, model)


@scenario()
def test_an_auxiliary_backward_on_one_rank_raises_on_all(rank):
    model = rank.wrap(Stack())
    features = main(model, rank.index)
    with pytest.raises(SyncError, match=r"rank 1 ran a backward outside the wrapper.*no_sync"):
        probe(model, features) if rank.index == 1 else main(model, rank.index)
    train(rank, model, one_probe)


@scenario()
def test_a_failure_in_an_auxiliary_backward_reaches_every_rank(rank):
    model = rank.wrap(Stack())
    features = main(model, rank.index)
    with pytest.raises(torch.OutOfMemoryError if rank.index == 1 else PeerBackwardError):
        model.module(features, (4, OUT_OF_MEMORY, 5) if rank.index == 1 else (4,)).sum().backward()
    train(rank, model, one_probe)


@scenario()
def test_nothing_is_awaited_after_a_failed_round(rank):
    model = rank.wrap(Stack())
    fail(rank, model, 0, lambda model, at: model(batch(at), (0, OUT_OF_MEMORY, 1)).sum().backward())
    if rank.index == 1:
        probe(model, batch(1))
    train(rank, model, one_probe)


def sum_of_squared_gradients(module):
    return sum(parameter.grad.square().sum() for parameter in module.parameters())


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("is_late", [False, True])
def test_a_penalty_on_the_mean_gradient_has_the_exact_derivative(is_late, transport):
    def first_backward(model, index):
        def add_more(grad):
            if torch.is_grad_enabled():  # The penalty's backward comes by here too.
                bare(model).layers[5](grad.detach()).square().sum().backward(create_graph=True)

        path = inserted(in_backward(add_more), 1) if is_late else range(6)
        model(batch(index), path).square().sum().backward(create_graph=True)

    def body(rank):
        model = rank.wrap(Stack())
        twin = copy.deepcopy(model.module)
        for index in range(rank.world):
            first_backward(twin, index)
        penalty = sum_of_squared_gradients(twin) / rank.world**2
        expected = torch.autograd.grad(penalty, list(twin.parameters()))
        for _ in range(3):
            model.zero_grad()
            first_backward(model, rank.index)
            penalty = sum_of_squared_gradients(model)
            model.zero_grad()
            penalty.backward()
            torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
        first_backward(model, rank.index)
        with our_warnings() as texts:
            torch.autograd.grad(sum_of_squared_gradients(model), list(model.parameters()))
        assert len(texts) == 1 and "derivatives are this rank's own" in texts[0]

    run_scenario(body)


@scenario()
def test_a_local_backward_that_fails_early_is_not_taken_for_an_auxiliary_one(rank):
    model = rank.wrap(Stack())
    main(model, rank.index)
    if rank.index == 1:
        with pytest.raises(torch.OutOfMemoryError):
            model.module(batch(1), (0, OUT_OF_MEMORY, 4)).sum().backward()
    train(rank, model)


def edits_a_mean_first(model, index):
    features = main(model, index)
    bare(model).layers[0].bias.grad += index
    bare(model).layers[1].bias.grad = torch.full((8,), float(index))
    probe(model, features)


def one_rank_logs_first(model, index):
    features = main(model, index)
    with no_sync(model):
        for _ in range(index):
            model(features)
    probe(model, features)


@scenario()
def test_what_one_rank_does_between_the_backwards_changes_nothing(rank):
    model = rank.wrap(Stack())
    for step in [edits_a_mean_first] * 3 + [one_rank_logs_first] * 3:
        train(rank, model, step)


@scenario()
def test_nothing_is_awaited_after_a_step_under_no_sync(rank):
    model = rank.wrap(Stack())
    main(model, rank.index)
    with model.no_sync():
        main(model, rank.index)
    if rank.index == 1:
        probe(model, batch(1))
    train(rank, model)


@pytest.mark.parametrize("as_bucket_view", [True, False])
@pytest.mark.parametrize("by_hand", [(), (1,)])
def test_a_comm_hook_changes_each_gradient_once(by_hand, as_bucket_view):
    def add_up(_, bucket):
        work = torch.distributed.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    def step(model, index):
        features = main(model, index)
        if index not in by_hand:
            probe(model, features)
        elif model is not bare(model):
            model.sync_gradients()

    def body(rank):
        model = rank.wrap(Stack(), gradient_as_bucket_view=as_bucket_view)
        model.register_comm_hook(None, add_up)
        for _ in range(3):
            train(rank, model, step, divisor=1)

    run_scenario(body)
