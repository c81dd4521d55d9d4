"""Gathered weights and unreduced gradients must not outlive what the user does to the model."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from flexreduce import RankLostError
from sharded import oracle
from sharded.models import Stack
from sharded.oracle import in_ranks
from sharded.scenarios import follow, layerdrop
from support.cases import DEPTH, batch
from support.ranks import run_ranks

pytestmark = oracle.needs_support
dense = follow(lambda rank, step: range(DEPTH))
UPDATES = ["optimizer", "in place", "foreach", "data", "load_state_dict"]


def update_after_a_forward(kept_by, update, rank, world):
    model, bare = oracle.twins(Stack, reshard_after_forward=kept_by != "no resharding")
    model.layers[rank].set_modules_to_forward_prefetch([model.layers[2], model.layers[3]])
    pairs = [(each, list(each.parameters())) for each in (model, bare)]
    for number in range(2):
        oracle.check_step(model, bare, dense, number)
        with torch.no_grad():
            model(batch(), [rank, 2])
            for each, parameters in pairs:
                if update == "optimizer":
                    torch.optim.SGD(parameters, lr=0.1).step()
                elif update == "in place":
                    for param in parameters:
                        param.mul_(0.9)
                elif update == "foreach":
                    torch._foreach_mul_(parameters, 0.9)
                elif update == "data":
                    for param in parameters:
                        param.data.mul_(0.9)
                else:
                    each.load_state_dict({k: 0.9 * v for k, v in each.state_dict().items()})
                each.zero_grad()


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("kept_by", ["no resharding", "unused prefetch"])
def test_forward_before_an_update_leaves_no_outdated_weights(kept_by, update):
    run_ranks(partial(update_after_a_forward, kept_by, update), timeout=20)


@in_ranks()
def test_ranks_see_sharded_parameters_again_after_one_has_evaluated(rank, world):
    model, bare = oracle.twins(Stack)
    oracle.compare(model, bare, layerdrop, steps=1)
    if rank == 0:
        with torch.no_grad():
            x = batch()
            oracle.assert_close(model(x), bare(x), "the output")
    dist.barrier()
    oracle.compare(model, bare, layerdrop, steps=1)


@in_ranks()
def test_zero_grad_between_forward_and_backward(rank, world):
    """The module then lists its gathered parameters, and not those that hold the gradients."""

    def step(model, rank, number):
        layerdrop(model, rank, number)
        output = model(batch(), [rank])
        model.zero_grad()
        return oracle.backward(output)

    oracle.train(Stack, step, steps=2)


@pytest.mark.parametrize("holder", ["container", "optimizer"])
def test_zero_grad_of_any_holder_clears_gradients_that_wait(holder):
    def body(rank, world):
        model, bare = oracle.twins(Stack)
        holders = {
            "container": torch.nn.Sequential(torch.nn.Sequential(model)),
            "optimizer": torch.optim.SGD(model.parameters()),
        }
        model.set_requires_gradient_sync(False)
        dense(model, rank, 0)
        holders[holder].zero_grad()
        model.set_requires_gradient_sync(True)
        oracle.check_step(model, bare, layerdrop, 0)

    run_ranks(body, timeout=20)


def fail_backward(model):
    def refuse(_):
        raise ArithmeticError

    x = batch().requires_grad_()
    x.register_hook(refuse)
    with pytest.raises(ArithmeticError):
        oracle.backward(model(x))


@in_ranks()
def test_optimizer_clears_a_failed_micro_batch(rank, world):
    model, bare = oracle.twins(Stack)
    optimizer = torch.optim.SGD(model.parameters())
    model.set_requires_gradient_sync(False)
    fail_backward(model)
    optimizer.zero_grad()
    model.set_requires_gradient_sync(True)
    oracle.check_step(model, bare, layerdrop, 0)


@in_ranks()
def test_failure_in_one_model_keeps_what_another_has_accumulated(rank, world):
    other, _ = oracle.twins(Stack)

    def step(model, rank, number):
        oracle.set_sync(model, False)
        dense(model, rank, number)
        if isinstance(model, FSDPModule):
            with torch.random.fork_rng():
                fail_backward(other)
            other.zero_grad()
        oracle.set_sync(model, True)
        return layerdrop(model, rank, number)

    oracle.train(Stack, step, steps=1)


@in_ranks()
def test_optimizer_in_backward_is_refused_if_ranks_order_units_differently(rank, world):
    model, _ = oracle.twins(Stack)
    for param in model.parameters():
        optimizer = torch.optim.SGD([param])
        param.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    oracle.backward(model(batch(), [rank, 2]))
    with pytest.raises(RankLostError, match=r"stepped the optimizer of 'layers\.\d'"):
        oracle.backward(model(batch(), [rank, 1 - rank]))
