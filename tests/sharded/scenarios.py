"""Changing graphs under fully_shard. Each function runs in every rank, on any device."""

from functools import partial

import torch
from torch.distributed.fsdp import FSDPModule

from sharded.models import Branches, Layer, Mixture, Stack, Student
from sharded.oracle import backward, is_sharded, meet, set_sync, skip_backward, train
from support.cases import DEPTH, batch, direct, random_layers, reentrant

SCENARIOS = {}  # With the number of ranks that each needs.


def scenario(world=2):
    def register(function):
        SCENARIOS[function] = world
        return function

    return register


def distil(model, rank, step):
    return backward(model(batch())["hidden_states"][2])


def route(model, rank, step):
    return backward(model(batch(rows=2), order=range(2)))


def layerdrop(model, rank, step, call=direct):
    return backward(model(batch(), random_layers(), call))


def follow(order, call=direct):
    """A step that runs the layers ``order(rank, step)``."""
    return lambda model, rank, step: backward(model(batch(), order(rank, step), call))


@scenario()
def dense():
    """The control: every rank runs every layer."""
    train(Stack, follow(lambda rank, step: range(DEPTH)))


@scenario()
def hidden_state_loss():
    """Distillation: the loss is on a hidden state, and the frozen layers after it still run."""
    train(Student, distil)


@scenario(world=4)
def hidden_state_loss_hybrid():
    """The same on a 2x2 mesh: two replicas of two shards each."""
    train(Student, distil, replicas=2)


@scenario()
def layerdrop_same_on_all_ranks():
    """Each step skips other layers, whose gradients stay None."""
    train(Stack, follow(lambda rank, step: [(0, 1, 3), (1,), (0, 2, 3), (2, 3)][step]))


@scenario()
def layerdrop_per_rank():
    """Each rank draws its own layers."""
    train(Stack, layerdrop)


@scenario()
def task_head_per_rank():
    """Each rank trains another head. Some heads have equal sizes, so a mix-up can be silent."""

    def step(model, rank, step):
        return backward(model(batch(), task=(1 + rank + step) % 4))

    train(Branches, step, Branches.units)


@scenario()
def idle_experts_inside_a_unit():
    """All ranks run the same units, but use different parameters in them."""
    train(partial(Stack, Mixture), route)


@scenario()
def experts_as_units():
    """Each expert is a unit inside its layer's unit, and the data decides which ones run."""

    def units(model):
        return [unit for layer in model.layers for unit in (*layer.experts, layer)]

    train(partial(Stack, Mixture), route, units)


@scenario()
def vision_tower_on_one_rank():
    """At most one rank has an image. It needs no gradient, so nothing marks the tower's end."""

    def step(model, rank, step):
        return backward(model(batch(), batch() if rank == step % 3 else None))

    train(Branches, step, Branches.units)


@scenario()
def shared_layer_reentrant():
    """One layer runs under two reentrant checkpoints, so its gradient arrives in two parts."""
    train(Stack, follow(lambda rank, step: (0, 1, 2, 1, 3), reentrant))


@scenario()
def reentrant_layerdrop_per_rank():
    """Ranks recompute different layers in the middle of backward."""
    train(Stack, partial(layerdrop, call=reentrant))


@scenario()
def order_and_repeats_per_rank():
    """Ranks run the layers in different orders, and different numbers of times."""
    orders = [(0, 1, 2, 3), (3, 2, 1, 0), (0, 1, 1, 1, 2), (2, 0, 2, 0), (1, 2)]
    train(Stack, follow(lambda rank, step: orders[rank + step]))


@scenario()
def accumulation_with_changing_usage():
    """Some layers run only in the micro-batches that do not synchronise."""

    def step(model, rank, step):
        losses = []
        for micro, order in enumerate([(rank, 2), (0,) if step % 2 else (3,), (1 - rank,)]):
            set_sync(model, micro == 2)
            losses.append(backward(model(batch(), order)))
        return torch.stack(losses)

    train(Stack, step)


@scenario()
def evaluation_depth_per_rank():
    """Ranks exit early at different depths under no_grad, then meet in the user's collective."""

    def step(model, rank, step):
        with torch.no_grad():
            output = model(batch(), range((step + 3 * rank) % (DEPTH + 1)))
        meet(model)
        return output + backward(model(batch()))

    train(Stack, step)


@scenario()
def rank_without_inner_units():
    """One rank runs no layer at all, and its peer still needs its shards."""
    train(Stack, follow(lambda rank, step: () if rank == step % 2 else range(DEPTH)))


@scenario(world=3)
def uneven_shards():
    """LayerDrop on three ranks. No size divides by three, and some shards are empty."""
    train(partial(Stack, partial(Layer, hidden=2)), layerdrop)


@scenario()
def few_layers_whole_at_once():
    """Sharding still saves memory: of four layers, at most two are whole at any time."""

    def step(model, rank, step):
        def check(*_):
            whole = sum(not is_sharded(layer) for layer in model.layers)
            assert whole <= 2 or not isinstance(model, FSDPModule), f"{whole} layers are whole"

        def call(layer, x):
            check()
            x.register_hook(check)
            return layer(x)

        return backward(model(batch(), range(rank * step, DEPTH), call))

    train(Stack, step, reshards=[True])


@scenario(world=4)
def layerdrop_hybrid():
    """Replicas differ too, so a gradient may exist in only one of them."""
    train(Stack, layerdrop, replicas=2)


@scenario(world=4)
def reshard_to_a_smaller_mesh():
    """Only the ranks that ran a layer hold its shard on that mesh. In odd steps all of them do."""

    def step(model, rank, step):
        return backward(model(batch(), range(DEPTH) if step % 2 else random_layers()))

    train(Stack, step, reshards=[2])


@scenario()
def habit_that_breaks():
    """After steps on which all agree, ranks skip, add and reorder layers that the recording has."""
    usual = (0, 1, 3)
    changes = [((0, 3), (0, 3)), (usual, (0, 1, 2, 3)), (usual, (0, 3, 1)), (usual, (0,))]
    for change in changes:
        train(Stack, follow(lambda rank, step, c=change: c[rank] if step == 3 else usual), steps=5)


@scenario()
def habit_that_breaks_inside_a_unit():
    """The recording reduces one half of each layer. Then a rank uses the other, or both."""

    class Halves(Layer):
        def forward(self, x, names):
            return sum(getattr(self, name)(x) for name in names).tanh()

    for change in [(["up"], ["up", "down"]), (["down"], ["down"])]:

        def step(model, rank, step, change=change):
            names = change[rank] if step == 3 else ["up"]
            return backward(model(batch(), call=lambda layer, x: layer(x, names)))

        train(partial(Stack, Halves), step, reshards=[True], steps=5)


@scenario()
def nothing_to_learn_from():
    """One rank skips its backward, its forward too, or has a constant for a loss."""

    def step(model, rank, step):
        if rank != step % 2:
            return layerdrop(model, rank, step)
        if step % 3:
            model(batch())
        if step % 3 == 2:
            return backward(torch.zeros(1, requires_grad=True))
        return skip_backward(model)

    train(Stack, step, steps=6)


@scenario()
def root_called_unevenly():
    """Ranks run different numbers of forwards, of evaluation batches and of micro-batches."""

    def step(model, rank, step):
        with torch.no_grad():
            for _ in range((rank + step) % 3 if step else 1):
                model(batch(), random_layers())
        meet(model)
        set_sync(model, False)
        for _ in range((rank + step) % 2):
            layerdrop(model, rank, step)
        set_sync(model, True)
        return backward(sum(model(batch(), random_layers()) for _ in range(1 + rank)))

    train(Stack, step)
