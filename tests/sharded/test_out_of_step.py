"""Two ranks with a sharded model and a FlexDDP do different things in one step.

Whatever those are, each rank goes on or gets one of our errors, and none waits for the timeout.
"""

import time
from contextlib import suppress
from itertools import combinations

import pytest
import torch
import torch.distributed as dist

from flexreduce import FlexDDP, RankLostError, SyncError, accumulate
from sharded import oracle
from sharded.models import Layer, Stack
from support.cases import batch
from support.marks import slow
from support.ranks import run_ranks

pytestmark = oracle.needs_support
TIMEOUT = 20


def train(function, hook=lambda _: None):
    x = batch().requires_grad_()
    x.register_hook(hook)
    oracle.backward(function(x))


def communicate(_):
    dist.all_reduce(torch.ones(1))


def train_in_a_loop(model):
    for rows in accumulate(model, [batch()]):
        oracle.backward(model(rows))


def differentiate(model):
    torch.autograd.grad(model(x := batch().requires_grad_()).sum(), x)


ACTIONS = {
    "nothing": lambda body, head: None,
    "both": lambda body, head: train(lambda x: head(body(x))),
    "body": lambda body, head: train(body),
    "head": lambda body, head: train(head),
    "sync head": lambda body, head: head.sync_gradients(),
    "sync body": lambda body, head: body.sync_gradients(),
    "collective in head": lambda body, head: train(head, communicate),
    "collective in body": lambda body, head: train(body, communicate),
    "collective in neither": lambda body, head: train(torch.sin, communicate),
    "collective": lambda body, head: communicate(None),
    "evaluate": lambda body, head: torch.no_grad()(body)(batch()),
    "accumulate body": lambda body, head: train_in_a_loop(body),
    "accumulate head": lambda body, head: train_in_a_loop(head),
    "raise": lambda body, head: train(lambda x: head(body(x)), lambda _: 1 / 0),
    "autograd.grad": lambda body, head: differentiate(body),
    "zero": lambda body, head: torch.zeros((), requires_grad=True).backward(),
    "diagnose body": lambda body, head: body.diagnose(),
    "diagnose head": lambda body, head: head.diagnose(),
}
QUICK = [
    ("both", "sync head"),
    ("sync head", "collective in head"),
    ("sync head", "collective in neither"),
    ("collective", "accumulate body"),
    ("accumulate body", "diagnose body"),
]


def build():
    body, head = oracle.twins(Stack)[0], FlexDDP(Layer())
    for _ in range(3):
        ACTIONS["both"](body, head)
    return body, head


@pytest.mark.parametrize(
    "pair", [each if each in QUICK else slow(each) for each in combinations(ACTIONS, 2)], ids=str
)
def test_no_rank_waits_for_the_timeout(pair):
    def run(rank, world):
        models, started = build(), time.monotonic()
        with suppress(SyncError, ZeroDivisionError):
            ACTIONS[pair[rank]](*models)
            ACTIONS["both"](*models)
            dist.barrier()
        assert time.monotonic() - started < TIMEOUT / 2

    run_ranks(run, timeout=TIMEOUT, deadline=3 * TIMEOUT)


@oracle.in_ranks()
def test_a_rank_that_diagnoses_alone_is_named(rank, world):
    body, _ = build()
    with pytest.raises(
        RankLostError, match=r"rank 0 is at diagnose\(\).*rank 1 is at a collective"
    ):
        dist.barrier() if rank else body.diagnose()
