"""No cost outlasts its cause."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from combinations.steps import (
    PATIENCE,
    WIDTH,
    Rank,
    Stack,
    Step,
    batch,
    in_backward,
    inserted,
    is_wrapper,
    plain,
    require_exact,
    scenario,
    train,
)


def require_overlap(rank: Rank, model: Any, step: Step = plain) -> None:
    for _ in range(PATIENCE):
        model.zero_grad()
        step(model, rank.index)
    train(rank, model, step)
    stats = model.stats()
    assert stats.overlap_off is None, f"overlap is still off: {stats.overlap_off}"
    assert stats.last.buckets_launched_early > 0, "no bucket left during backward"


def meanwhile(model: Any, index: int, job: Callable[[], Any]) -> None:
    """A plain step, halfway through whose backward another thread happens to run `job`."""

    def let_it_run(_: Tensor) -> None:
        if is_wrapper(model):
            thread = threading.Thread(target=job)
            thread.start()
            thread.join()

    model(batch(index), inserted(in_backward(let_it_run), 3)).square().sum().backward()


@scenario()
def test_overlap_survives_a_background_collective(rank: Rank) -> None:
    """A metrics thread uses its own group once during a backward: overlap stays."""
    model, metrics = rank.wrap(Stack()), dist.new_group()
    for _ in range(3):
        train(rank, model)
    job = partial(dist.all_reduce, torch.ones(1), group=metrics)
    for step in (partial(meanwhile, job=job), plain):
        train(rank, model, step)
        last = model.stats().last
        assert (
            last.buckets_launched_early >= last.buckets_launched - 2 > 0
            and last.bytes_repaired == 0
        )


@scenario()
def test_overlap_without_the_host_channel(rank: Rank) -> None:
    """The host channel cannot connect, so messages use the group: a plain model still overlaps."""
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"  # The group itself is connected by now.
    require_overlap(rank, rank.wrap(Stack()))


@scenario()
def test_removed_layer_is_freed(rank: Rank) -> None:
    """Every rank drops a layer after wrapping: its memory and its place in the buckets go too."""
    model = rank.wrap(Stack())
    train(rank, model)
    weight = StorageWeakRef(model.module.layers[2].weight.untyped_storage())
    model.module.layers[2] = nn.Identity()
    for _ in range(PATIENCE):
        plain(model, rank.index)
    train(rank, model)
    gc.collect()
    assert weight.expired(), "the removed layer's weight is still in memory"
    skipped = model.stats().last.bytes_skipped
    assert skipped == 0, f"the buckets still hold {skipped} bytes that nobody uses"


def quickest(action: Callable[[], Any]) -> float:
    """The least CPU time of many calls, which other processes hardly affect."""
    times = []
    for _ in range(200):
        start = time.thread_time()
        action()
        times.append(time.thread_time() - start)
    return min(times)


@scenario(world=1)
def test_forward_cost_ignores_live_outputs(rank: Rank) -> None:
    """A rollout keeps 20,000 outputs for one loss: a forward costs about what it did at first."""
    model, x, kept = rank.wrap(nn.Linear(WIDTH, WIDTH)), batch(0), []
    train(rank, model)
    first = quickest(lambda: kept.append(model(x)))
    kept += [model(x) for _ in range(20_000)]
    ratio = quickest(lambda: kept.append(model(x))) / first
    assert ratio < 3, f"a forward has become {ratio:.0f} times slower"


class Scalars(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.values = nn.ParameterList(torch.randn(4) for _ in range(count))

    def forward(self, chosen: Iterable[int]) -> Tensor:
        values = list(self.values)
        return torch.stack([values[at] for at in chosen]).square().sum()


def require_few_messages(rank: Rank, model: Any, step: Step) -> None:
    """Counts one step's collectives, sends and receives, as the profiler shows them."""
    model.zero_grad()
    with torch.autograd.profiler.profile() as profile:
        step(model, rank.index)
    require_exact(model, step, range(rank.world))
    count = sum(event.name.startswith("gloo:") for event in profile.function_events)
    assert count == (model.stats().transport == "process_group")


@scenario()
def test_scattered_tiny_gradients_travel_together(rank: Rank) -> None:
    """Two ranks each use every third of 1,000 tiny parameters: exact, in one message."""

    def step(model: Any, index: int) -> None:
        model(range(index, 1000, 3)).backward()

    model = rank.wrap(Scalars(1000), bucket_cap_mb=None)
    train(rank, model, lambda model, _: model(range(1000)).backward())
    train(rank, model, step)
    require_few_messages(rank, model, step)


@scenario()
def test_a_removed_layer_that_the_user_keeps_gives_up_its_slots_and_can_return(rank: Rank) -> None:
    model = rank.wrap(Stack())
    train(rank, model)
    layer = model.module.layers[2]
    model.zero_grad()
    model.module.layers[2] = nn.Identity()
    for _ in range(2):
        train(rank, model)
    assert model.stats().last.bytes_skipped == 0
    model.module.layers[2] = layer
    for _ in range(2):
        train(rank, model)
    assert model.stats().last.bytes_repaired == 0


@scenario()
def test_a_layer_that_one_rank_has_removed_is_still_averaged(rank: Rank) -> None:
    def step(model, index):
        model(batch(index), (0, 1) if index else (0, 1, 2)).square().sum().backward()

    model = rank.wrap(Stack())
    train(rank, model, step)
    if rank.index == 1:
        model.module.layers[2] = nn.Identity()
    for _ in range(5):
        model.zero_grad()
        step(model, rank.index)
    assert model.stats().last.host_messages == 1
    if rank.index == 0:
        require_exact(model, step, range(rank.world))


@scenario(world=1)
def test_leaf_outputs_that_never_get_a_backward_are_freed(rank: Rank) -> None:
    model, outputs = rank.wrap(Stack()), []
    for _ in range(100):
        outputs.append(StorageWeakRef(model(batch(0).requires_grad_(), ()).untyped_storage()))
    assert sum(not output.expired() for output in outputs) <= 2
