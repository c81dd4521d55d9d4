import copy

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP
from support import cases
from support.cases import Net, batch, no_sync
from support.faults import step_that_calls
from support.oracle import Subject, plain_step
from support.ranks import run_ranks

pytestmark = [
    pytest.mark.torch_internals,
    pytest.mark.skipif(
        not hasattr(DistributedDataParallel, "finalize_backward"), reason="needs torch 2.16"
    ),
]


def finalizing(step_of):
    def step_then_finalize(model, raw, rank, step):
        step_of(model, raw, rank, step)
        if model is not raw:
            assert model.should_finalize_after_backward
            model.finalize_backward()

    return step_then_finalize


def test_gradients_are_exact_on_the_wrapper_its_copy_and_a_new_group(transport):
    def body(rank, world):
        subject = Subject(rank, world)
        assert not subject.model.should_finalize_after_backward
        subject.model.require_manual_backward_finalization = True
        subject.check_steps(4, finalizing(cases.reentrant_layerdrop.step))
        subject.model = copy.deepcopy(subject.model)
        subject.raw = subject.model.module
        subject.check_steps(3, finalizing(cases.accumulate.step))
        subject.model._update_process_group(dist.new_group())
        subject.check_steps(3, finalizing(plain_step))
        subject.model.require_manual_backward_finalization = False
        subject.check_steps()

    run_ranks(body)


@pytest.mark.parametrize("wrapper", [FlexDDP, DistributedDataParallel])
def test_misuse_raises_as_under_ddp_and_training_goes_on(wrapper):
    def body(rank, world):
        model = wrapper(raw := Net())
        model(batch()).sum().backward()
        with pytest.raises(RuntimeError, match="manual backward finalization is not required"):
            model.finalize_backward()
        model.require_manual_backward_finalization = True
        with pytest.raises(RuntimeError, match="no gradient reduction requires finalization"):
            model.finalize_backward()

        def too_early():
            with pytest.raises(RuntimeError, match="before all DDP buckets were ready"):
                model.finalize_backward()

        step_that_calls(too_early, on_rank=rank)(model, raw, rank, 0)
        model.finalize_backward()
        with pytest.raises(RuntimeError, match="no gradient reduction requires finalization"):
            model.finalize_backward()
        with no_sync(model, raw):
            model(batch()).sum().backward()
            with pytest.raises(RuntimeError, match="no gradient reduction requires finalization"):
                model.finalize_backward()
        model(batch()).sum().backward()
        model.finalize_backward()
        return raw.stem[0].weight.grad.tolist()

    first, second = run_ranks(body)
    assert first == second
