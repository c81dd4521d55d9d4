import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP, SyncError
from support import cases, hard_cases
from support.oracle import Subject, assert_gradients, check_case
from support.ranks import run_ranks

changing_graphs = pytest.mark.parametrize(
    "case",
    [
        cases.task_head_per_rank,
        cases.reentrant_layerdrop,
        cases.reentrant_reuse_grows_late,
        cases.reentrant_nested,
        cases.unfreeze_after_wrap,
        cases.accumulate_varying_usage,
        hard_cases.custom_function_calls_backward,
    ],
    ids=lambda case: case.name,
)


@changing_graphs
@pytest.mark.parametrize(
    ("hook", "tolerance"),
    [
        (default_hooks.allreduce_hook, None),
        (default_hooks.fp16_compress_hook, 0.003),
        (default_hooks.bf16_compress_hook, 0.02),
    ],
)
def test_the_stock_hooks_average(case, hook, tolerance):
    def prepare(model):
        model.register_comm_hook(None, hook)

    assert check_case(case, prepare=prepare, tolerance=tolerance)[0][-1].transport == "comm_hook"


def power_state(rank_of_approximation):
    return power_sgd.PowerSGDState(
        None, rank_of_approximation, start_powerSGD_iter=2, min_compression_rate=0
    )


@pytest.mark.parametrize("case", [cases.layerdrop, cases.reentrant_layerdrop])
@pytest.mark.parametrize("bucket_cap_mb", [0.001, 1])
def test_power_sgd_runs_on_a_changing_graph(case, bucket_cap_mb):
    def body(rank, world):
        subject, state = Subject(rank, world, bucket_cap_mb=bucket_cap_mb), power_state(2)
        subject.model.register_comm_hook(state, power_sgd.powerSGD_hook)
        for step in range(8):
            subject.raw.zero_grad()
            expected = subject.expected(case.step, step)
            subject.run(case.step, step)
            for name, parameter in subject.raw.named_parameters():
                assert (parameter.grad is not None) == (name in expected)
                assert name not in expected or parameter.grad.isfinite().all()
            weight = subject.raw.heads[0].weight.grad
            assert (torch.linalg.matrix_rank(weight) == 2) == (step >= 2)
        return state.iter, [p.grad is None or p.grad.tolist() for p in subject.raw.parameters()]

    first, second = run_ranks(body)
    assert first == second and first[0] == 8


def test_power_sgd_gives_what_it_gives_under_ddp():
    def gradient(wrapper, rank):
        torch.manual_seed(rank)
        model = wrapper(torch.nn.Linear(8, 8, bias=False))
        model.register_comm_hook(power_state(1), power_sgd.powerSGD_hook)
        for _ in range(5):
            model.zero_grad()
            model(cases.batch()).square().sum().backward()
        return model.module.weight.grad

    def body(rank, world):
        assert torch.equal(gradient(FlexDDP, rank), gradient(DistributedDataParallel, rank))

    run_ranks(body)


def test_post_local_sgd_stops_averaging_when_told():
    def body(rank, world):
        step_of, subject = cases.reentrant_shared_layer.step, Subject(rank, world)
        own_group, _ = dist.new_subgroups(group_size=1)
        state = local_sgd.PostLocalSGDState(None, own_group, start_localSGD_iter=3)
        subject.model.register_comm_hook(state, local_sgd.post_localSGD_hook)
        subject.check_steps(3, step_of)
        subject.ranks = [rank]
        subject.check_steps(3, step_of)

    run_ranks(body)


def test_a_hook_sees_each_real_bucket_once_in_order_and_undivided():
    def body(rank, world):
        subject, calls = Subject(rank, world), []

        def keep_local(state, bucket):
            assert type(bucket) is dist.GradBucket
            shapes = [
                [each.shape for each in part] for part in (bucket.gradients(), bucket.parameters())
            ]
            assert shapes[0] == shapes[1]
            calls.append((bucket.index(), bucket.is_last()))
            future = torch.futures.Future()
            future.set_result(bucket.buffer().clone())
            return future

        subject.model.register_comm_hook(None, keep_local)
        for step in range(4):
            calls.clear()
            subject.raw.zero_grad()
            subject.run(cases.reentrant_shared_layer.step, step)
            own = subject.expected(cases.reentrant_shared_layer.step, step, ranks=[rank])
            assert_gradients(subject.raw, own)
            assert calls == [(index, index == len(calls) - 1) for index in range(len(calls))]
        return len(calls)

    assert min(run_ranks(body)) > 2


def test_a_gradient_too_late_for_its_hook_is_named_on_every_rank():
    def body(rank, world):
        case = hard_cases.hook_runs_a_backward_on_a_sent_layer
        subject = Subject(rank, world, case.build)
        subject.model.register_comm_hook(None, default_hooks.allreduce_hook)
        subject.check_steps()
        with pytest.raises(SyncError, match=r"gradient of '\S+' on rank 0 arrived after"):
            subject.run(case.step, 3)
        subject.check_steps()

    run_ranks(body)
