"""A rank that has nothing to learn from, and says so in no way."""

import threading

import pytest
import torch
from torch import nn

from flexreduce import FlexDDP, SyncError, fully_shard
from sharded import oracle
from support.cases import batch
from support.faults import our_warnings
from support.frameworks import assert_mean_of_local, clean_copy
from support.oracle import Subject
from support.ranks import run_ranks


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.projector, self.language = nn.Linear(8, 8), nn.Linear(8, 1).requires_grad_(False)

    def forward(self, text, has_image):
        return self.language(self.projector(text) if has_image else text).square().mean()


def shard(raw):
    for unit in (raw.projector, raw.language, raw):
        fully_shard(unit, mesh=oracle.device_mesh())
    return raw


CONSTANTS = [
    lambda loss: loss,
    lambda loss: torch.zeros((), requires_grad=True),
    lambda loss: 1024 * torch.tensor([0.0], requires_grad=True).sum() / 4,
]


@pytest.mark.parametrize("wrap", [FlexDDP, pytest.param(shard, marks=oracle.needs_support)])
def test_a_backward_from_a_constant_counts_as_zeros(wrap):
    def body(rank, world):
        twin = clean_copy(raw := Captioner())
        model = wrap(raw)
        torch.manual_seed(rank)
        for step in range(12):
            for micro_batch in range(1 + step % 2):
                syncs, text = micro_batch == step % 2, batch()
                has_image = (step // 2 + micro_batch) % 2 == rank
                model.require_backward_grad_sync = syncs
                oracle.set_sync(model, syncs)
                loss = model(text, has_image)
                with torch.no_grad():  # As for a reference policy.
                    model(text, False)
                assert loss.requires_grad == has_image
                (loss if has_image else CONSTANTS[step % 3](loss)).backward()
                if has_image:
                    twin(text, True).backward()
            assert_mean_of_local(raw, twin)
            raw.zero_grad()
            twin.zero_grad()
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.zeros(()).backward()  # No forward is waiting for it.

    run_ranks(body, timeout=20)


@oracle.in_ranks()
def test_sync_gradients_after_a_constant_loss_means_the_same_round(rank, world):
    def step_of(model, raw, own_rank, step):
        loss = model(batch()).square().mean()
        if own_rank == 0:
            return loss.backward()
        if model is not raw:
            torch.zeros((), requires_grad=True).backward()
            if step % 2:
                model.sync_gradients()

    subject = Subject(rank, world)
    subject.check_steps(4, step_of)
    subject.model.sync_gradients()
    assert subject.model.stats().rounds == 5


@oracle.in_ranks()
def test_a_fresh_zero_needs_no_forward_and_is_left_alone_after_the_round(rank, world):
    def step_of(model, raw, own_rank, step):
        zero = torch.zeros((), requires_grad=True)
        if own_rank == step % 2:
            return model is raw or zero.backward()
        model(batch()).square().mean().backward()
        if model is not raw:
            zero.backward()

    Subject(rank, world).check_steps(4, step_of)


@oracle.in_ranks()
def test_a_fresh_zero_that_was_not_meant_to_stand_in_is_an_error(rank, world):
    model = Subject(rank, world).model
    with pytest.raises(SyncError, match=r"rank 1 ran a second backward.*constant zero"):
        for _ in range(2):
            loss = model(batch()).square().mean()
            if rank:
                torch.zeros((), requires_grad=True).backward()
            loss.backward()


@oracle.in_ranks()
def test_a_fresh_zero_that_no_update_follows_gets_a_warning(rank, world):
    model, other = Subject(rank, world).model, nn.Linear(1, 1)
    for stepped, expected in [(model, 0), (other, rank)]:
        optimizer = torch.optim.SGD(stepped.parameters(), fused=True)
        with our_warnings() as warned:
            model.zero_grad()
            (torch.zeros((), requires_grad=True) if rank else model(batch()).sum()).backward()
            optimizer.step()
            model.zero_grad()
            model(batch()).sum().backward()
        assert ["rank 1 called backward() on a constant" in w for w in warned] == [True] * expected


@oracle.in_ranks()
def test_an_unrelated_backward_is_left_alone(rank, world):
    def zero():
        return torch.zeros((), requires_grad=True)

    def on_another_thread():
        thread = threading.Thread(target=zero().backward)
        thread.start()
        thread.join()

    subject = Subject(rank, world)
    for unrelated in [
        lambda: nn.Parameter(torch.zeros(())).backward(),
        lambda: (zero() - 3).square().backward(),
        lambda: (torch.ones((), requires_grad=True) - 1).backward(),
        lambda: torch.zeros(3, requires_grad=True).sum().backward(),
        lambda: torch.autograd.grad(2 * (leaf := zero()), leaf),
        lambda: zero().backward(inputs=list(subject.raw.parameters())),
        on_another_thread,
    ]:

        def step_of(model, raw, own_rank, step, unrelated=unrelated):
            loss = model(batch()).square().mean()
            if own_rank and model is not raw:
                unrelated()
            loss.backward()

        subject.check_steps(1, step_of)


@oracle.in_ranks()
def test_a_step_on_gradients_from_no_sync_warns_once(rank, world):
    def train(syncs_last=False, reduces_by_hand=False):
        subject = Subject(rank, world)
        optimizer = torch.optim.SGD(subject.raw.parameters(), lr=0.1)
        with our_warnings() as warned:
            for _ in range(3):
                for syncs in (not syncs_last, syncs_last):
                    subject.model.require_backward_grad_sync = syncs
                    subject.run()
                for parameter in subject.raw.parameters() if reduces_by_hand else ():
                    torch.distributed.all_reduce(parameter.grad)
                optimizer.step()
                optimizer.zero_grad()
        return warned

    (text,) = train()
    assert f"rank {rank} is stepping '" in text and "under no_sync()" in text
    assert train(syncs_last=True) == train(reduces_by_hand=True) == []
