"""An update with gradients that were never averaged is loud, and nothing else is."""

import copy

import pytest
import torch
import torch.distributed as dist

from combinations.steps import (
    Stack,
    bare,
    batch,
    in_backward,
    inserted,
    plain,
    require_exact,
    run_scenario,
    scenario,
    train,
)
from flexreduce import SyncError
from support.faults import our_warnings

RATE = 0.01


def with_optimizer(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, **options)
    optimizer.step()
    optimizer.zero_grad()


def with_fused_optimizer(model):
    with_optimizer(model, fused=True)


@torch.no_grad()
def in_place(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.sub_(parameter.grad, alpha=RATE)
    model.zero_grad()


def through_data(model):
    for parameter in model.parameters():
        parameter.data.sub_(parameter.grad, alpha=RATE)
    model.zero_grad()


def bypass(model, index):
    plain(model.module, index)


def penalise(model, weight=1):
    (weight * sum(parameter.abs().sum() for parameter in model.parameters())).backward()


def warnings_of(step, update=with_optimizer, count=3):
    def body(rank):
        model = rank.wrap(Stack())
        with our_warnings() as texts:
            for _ in range(count):
                step(model, rank.index)
                update(model)
        if not texts:
            model.check_replicas()
        return texts

    return run_scenario(body)


def write_gradients(model, index):
    parameters = list(model.parameters())
    loss = model(batch(index)).square().sum()
    for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = grad


def reduce_by_hand(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def log_gradient_norm(model, index):
    plain(model, index)
    if index == 0:
        torch.autograd.grad(model(batch(0)).sum(), list(model.parameters()))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def sharpness_aware(model, index):
    parameters = list(model.parameters())
    grads = torch.autograd.grad(model(batch(index)).square().sum(), parameters)
    saved = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        torch._foreach_add_(parameters, grads, alpha=RATE)
    plain(model, index)
    model.load_state_dict(saved)


def sharpness_aware_after_arming_by_hand(model, index):
    parameters, saved = list(model.parameters()), copy.deepcopy(model.state_dict())
    loss = model(batch(index)).square().sum()
    model.reducer.prepare_for_backward([loss])
    grads = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        torch._foreach_add_(parameters, grads, alpha=RATE)
    plain(model, index)
    model.load_state_dict(saved)


def broadcast_by_hand(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.grad, 0)


def penalty_after_arming_by_hand(model, index):
    with model.no_sync():
        loss = model(batch(index)).square().sum()
    model.reducer.prepare_for_backward([loss])
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(grad.square().sum() for grad in grads)).backward()


def penalty_in_a_step_of_its_own(model, index):
    plain(model, index)
    with_optimizer(model)
    penalise(model)


def first_order_meta_learning(model, index):
    parameters, saved = list(model.parameters()), copy.deepcopy(model.state_dict())
    for _ in range(2):
        grads = torch.autograd.grad(model.module(batch(index)).square().sum(), parameters)
        with torch.no_grad():
            torch._foreach_sub_(parameters, grads, alpha=RATE)
    bypass(model, index)
    model.sync_gradients()
    model.load_state_dict(saved)


HARMLESS = {
    "first-order meta-learning": first_order_meta_learning,
    "bypass, then sync_gradients": lambda model, at: (bypass(model, at), model.sync_gradients()),
    "bypass, then a round": lambda model, at: (bypass(model, at), plain(model, at)),
    "bypass, then all_reduce": lambda model, at: (bypass(model, at), reduce_by_hand(model)),
    "penalty after": lambda model, at: (plain(model, at), penalise(model)),
    "two penalties": lambda model, at: (plain(model, at), penalise(model), penalise(model)),
    "uneven penalty before": lambda model, at: (penalise(model, at), plain(model, at)),
    "penalty in a step of its own": penalty_in_a_step_of_its_own,
    "written, then sync_gradients": lambda m, at: (write_gradients(m, at), m.sync_gradients()),
    "written, then all_reduce": lambda m, at: (write_gradients(m, at), reduce_by_hand(m)),
    "a log on one rank": log_gradient_norm,
    "sharpness-aware": sharpness_aware,
    "sharpness-aware after arming by hand": sharpness_aware_after_arming_by_hand,
    "written, then broadcast": lambda m, at: (write_gradients(m, at), broadcast_by_hand(m)),
    "penalty after arming by hand": penalty_after_arming_by_hand,
}


@pytest.mark.parametrize("step", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_habit_is_quiet(step):
    for update in (with_optimizer, in_place):
        assert warnings_of(step, update) == [[], []]


def under_no_sync(model, index):
    with model.no_sync():
        plain(model, index)


def update_one_layer_through_data(model):
    through_data(model.module.layers[0])


@pytest.mark.parametrize(
    ("afterwards", "update"), [(under_no_sync, in_place), (None, update_one_layer_through_data)]
)
def test_nothing_that_follows_hides_a_bypass(afterwards, update):
    def body(rank):
        model = rank.wrap(Stack())
        with our_warnings() as texts:
            bypass(model, rank.index)
            if afterwards:
                afterwards(model, rank.index)
            update(model)
            plain(model, rank.index)
        assert len(texts) == 1 and "outside the wrapper's forward" in texts[0]

    run_scenario(body)


EARLIER = {
    "no_sync": lambda rank, model: (under_no_sync(model, rank.index), model.zero_grad()),
    "autograd.grad of a bias": lambda rank, model: torch.autograd.grad(
        model(batch(0)).sum(), model.module.layers[0].bias
    ),
    "another wrapper": lambda rank, model: rank.wrap(model.module),
}


@pytest.mark.parametrize("earlier", EARLIER.values(), ids=EARLIER)
def test_nothing_that_came_before_hides_written_gradients(earlier):
    def body(rank):
        model = rank.wrap(Stack())
        _kept_alive = earlier(rank, model)
        write_gradients(model, rank.index)
        with pytest.raises(SyncError, match=r"autograd\.grad"):
            with_optimizer(model.module.layers[1:])

    run_scenario(body)


@pytest.mark.parametrize("update", [with_optimizer, with_fused_optimizer, in_place, through_data])
@pytest.mark.parametrize("mistake", ["bypass", "bypass after a round"])
def test_a_drift_warns_once(mistake, update):
    def step(model, index):
        if mistake != "bypass":
            plain(model, index)
        bypass(model, index)

    for index, (text,) in enumerate(warnings_of(step, update)):
        assert f"rank {index} reached 'layers.0.weight'" in text and "sync_gradients()" in text


@scenario()
def test_sync_gradients_excuses_only_the_backward_that_it_follows(rank):
    model = rank.wrap(Stack())
    with our_warnings() as quiet:
        for _ in range(5):
            bypass(model, rank.index)
            model.sync_gradients()
            with_optimizer(model)
    with our_warnings() as texts:
        bypass(model, rank.index)
        with_optimizer(model)
    assert not quiet and len(texts) == 1


@pytest.mark.parametrize("rounds_before", [0, 2])
def test_written_gradients_are_refused_before_the_step(rounds_before):
    def body(rank):
        model = rank.wrap(Stack())
        for _ in range(rounds_before):
            train(rank, model)
        model.zero_grad()
        write_gradients(model, rank.index)
        dist.all_reduce(torch.zeros(3))  # Metrics.
        dist.all_gather_object([None] * rank.world, {"losses": list(range(500))})
        with pytest.raises(SyncError, match=rf"rank {rank.index} .*autograd\.grad.*sync_gradients"):
            with_optimizer(model)
        model.check_replicas()
        model.sync_gradients()
        require_exact(model, plain, range(rank.world))
        with_optimizer(model)

    run_scenario(body)


@scenario()
def test_gradients_written_in_place_are_refused_by_the_second_step(rank):
    model = rank.wrap(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    plain(model, rank.index)
    parameters = list(model.parameters())
    with pytest.raises(SyncError, match=r"autograd\.grad"):
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            grads = torch.autograd.grad(model(batch(rank.index)).sum(), parameters)
            torch._foreach_add_([parameter.grad for parameter in parameters], grads)
            optimizer.step()


def write_after_arming(model, index):
    with model.no_sync():
        loss = model(batch(index)).sum()
    model.reducer.prepare_for_backward([loss])
    for parameter in model.parameters():
        edge = torch.autograd.graph.get_gradient_edge(parameter)
        (parameter.grad,) = torch.autograd.grad(loss, [edge], retain_graph=True)


@pytest.mark.parametrize("write", [write_gradients, write_after_arming])
def test_updates_without_an_optimizer_warn(write):
    for (text,) in warnings_of(write, in_place):
        assert "after autograd.grad" in text


@scenario()
def test_local_steps_under_no_sync_are_quiet(rank):
    model = rank.wrap(Stack())
    with our_warnings() as texts, model.no_sync():
        for step in (write_gradients, write_gradients, bypass, bypass):
            step(model, rank.index)
            with_optimizer(model)
    assert not texts


@scenario()
def test_a_closure_may_average_what_came_before_the_step(rank):
    model = rank.wrap(Stack())
    with our_warnings() as texts:
        bypass(model, rank.index)
        torch.optim.SGD(model.parameters(), lr=RATE).step(lambda: plain(model, rank.index))
    assert not texts


@scenario()
def test_one_tensor_may_be_written_to_several_gradients(rank):
    model = rank.wrap(Stack())
    one, other, third = (layer.bias for layer in model.module.layers[::2])
    one.grad = torch.full((8,), 1.0 + rank.index)
    other.grad = one.grad if rank.index == 0 else torch.full((8,), 5.0)
    third.grad = torch.tensor(2.0 * rank.index).expand(8)
    model.sync_gradients()
    assert [each.grad.tolist() for each in (one, other, third)] == [[x] * 8 for x in (1.5, 3, 1)]


def step_and_clear(parameter, **options):
    torch.optim.SGD([parameter], lr=RATE, **options).step()
    parameter.grad = None


def subtract_through_data(parameter):
    parameter.data = parameter.data - RATE * parameter.grad


HOOKS = {
    "optimizer": step_and_clear,
    "fused optimizer": lambda parameter: step_and_clear(parameter, fused=True),
    "without clearing": lambda parameter: torch.optim.SGD([parameter], lr=RATE).step(),
    "through data": subtract_through_data,
}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_step_in_a_gradient_hook_raises_on_every_rank(hook, transport):
    def body(rank):
        model = rank.wrap(Stack())
        for _ in range(2):
            train(rank, model)
        if rank.index == 1:
            model.module.layers[2].weight.register_post_accumulate_grad_hook(hook)
        with pytest.raises(
            SyncError, match=r"'layers\.2\.weight' was changed .* rank 1.*optimizer"
        ):
            plain(model, rank.index)

    run_scenario(body)


@scenario()
def test_a_step_in_a_later_hook_raises_too(rank):
    model = rank.wrap(Stack())
    path = inserted(in_backward(lambda _: in_place(model.module.layers[5])), 2)
    with pytest.raises(SyncError, match=r"'layers\.5\.\w+' was changed during backward"):
        model(batch(rank.index), path).sum().backward()


@scenario()
def test_a_hook_may_edit_or_drop_its_own_gradient(rank):
    def step(model, index):
        first, second = (layer.weight for layer in bare(model).layers[:2])
        with (
            first.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)),
            second.register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(-1, 1), None)[1]),
        ):
            plain(model, index)

    model = rank.wrap(Stack())
    for _ in range(4):
        train(rank, model, step)


@scenario()
def test_gradients_written_in_a_closure_are_refused(rank):
    model = rank.wrap(Stack())
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    # The optimizer's hook is registered by the first call of autograd.grad.
    optimizer.step(lambda: (write_gradients(model, rank.index), model.sync_gradients()))
    optimizer.zero_grad()
    with pytest.raises(SyncError, match=r"autograd\.grad"):
        optimizer.step(closure=lambda: write_gradients(model, rank.index))
    model.check_replicas()
