"""What replaces DDP's error: warnings, the report and the replica check."""

import io
from contextlib import redirect_stdout

import pytest
import torch

from flexreduce import FlexDDP, SyncError
from support import cases
from support.cases import batch, mse
from support.faults import our_warnings
from support.oracle import Subject
from support.ranks import run_ranks


def own_head(model, raw, rank, step):
    mse(model(batch(), head=rank, path=[0, 0, 1, 2], run=cases.reentrant)).backward()


@pytest.mark.parametrize(("options", "due"), [({}, 100), ({"unused_rounds": 3}, 3)])
def test_parameters_that_no_rank_uses_are_named_once_on_one_rank(options, due):
    def body(rank, world):
        subject, heard = Subject(rank, world, cases.ThreeHeads, **options), {}
        for step in range(1, 2 * due + 2):
            with our_warnings() as texts:
                subject.run(own_head)
            heard |= dict.fromkeys([step] * len(texts), texts)
        return heard

    first, second = run_ranks(body)
    assert list(first) == [due] and not second
    (text,) = first[due]
    assert text.splitlines()[1:-1] == ["  layers.3.0: weight, bias", "  heads.2: weight, bias"]


def test_a_backward_that_bypasses_the_wrapper_warns_once():
    def body(rank, world):
        subject = Subject(rank, world)
        with our_warnings() as quiet:
            subject.check_steps(3, cases.accumulate.step)
            subject.check_steps(3, cases.gradient_penalty.step)
        with our_warnings() as texts:
            for _ in range(3 * rank):
                mse(subject.raw(batch())).backward()
        subject.check_steps()
        return quiet + texts

    nothing, (text,) = run_ranks(body)
    assert not nothing and "rank 1" in text and "sync_gradients()" in text


def test_a_wrapper_that_is_deleted_before_backward_warns():
    def body(rank, world):
        with our_warnings() as texts:
            mse(FlexDDP(cases.Net())(batch())).backward()
        return texts

    for (text,) in run_ranks(body):
        assert "not averaged" in text


def test_the_report_says_what_each_module_did(transport):
    def body(rank, world):
        subject = Subject(rank, world, cases.ThreeHeads)
        with redirect_stdout(io.StringIO()) as printed:
            subject.model.report()
            subject.check_steps(1, own_head)
            subject.model.report()
            subject.check_steps(3, own_head)
            subject.model.report()
        return printed.getvalue()

    text = run_ranks(body)[0]
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines()}
    assert rows["layers.0.0"] == ["100%", "100%", "2.00", "0", "2.3", "kB", "0", "B"]
    assert rows["heads.1"][:3] == ["0%", "100%", "0.00"]
    assert rows["heads.2"] == ["0%", "0%", "0.00", "0", "0", "B", "2.3", "kB"]
    assert "no round has run yet" in text and "because the first round" in text
    assert "Backward waited" in text and text.endswith("Overlap is on.\n")


def test_check_replicas_names_the_first_difference(transport):
    def body(rank, world):
        subject = Subject(rank, world)
        subject.model.check_replicas()
        if rank == 2:
            for layer in subject.raw.layers[1:]:
                bias = layer[0].bias.detach()
                bias[3] = torch.nextafter(bias[3], bias[3] + 1)
        with pytest.raises(SyncError, match=r"'layers.1.0.bias' differs between rank 0 and rank 2"):
            subject.model.check_replicas()

    run_ranks(body, world=3)
