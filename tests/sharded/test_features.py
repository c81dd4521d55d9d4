"""FSDP2's own features, and programs that go beyond one root module and one loss."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flexreduce
from flexreduce import FlexDDP, fully_shard
from flexreduce._torch.fsdp_unit import Unit
from flexreduce.sharded._channel import MeshChannel
from flexreduce.sharded._runner import Runner
from sharded import oracle
from sharded.models import Branches, Layer, Stack
from sharded.oracle import in_ranks
from sharded.scenarios import follow, layerdrop
from support.cases import DEPTH, batch, mse, random_layers, reentrant
from support.oracle import assert_gradients, gradients_of
from support.ranks import run_ranks

pytestmark = [oracle.needs_support, pytest.mark.torch_internals]
dense = follow(lambda rank, step: range(DEPTH))


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def accumulate(model, rank, step):
    oracle.set_sync(model, False)
    layerdrop(model, rank, step)
    oracle.set_sync(model, True)
    return layerdrop(model, rank, step)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_mixed_precision(reduce_dtype):
    def body(rank, world):
        policy = fsdp.MixedPrecisionPolicy(torch.float32, reduce_dtype, torch.float64)
        inner = fsdp.MixedPrecisionPolicy(torch.float32, reduce_dtype)
        _, bare = oracle.twins(Stack)
        model, mesh = copy.deepcopy(bare), oracle.device_mesh()
        for layer in model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=inner)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        for number in range(6):
            oracle.check_step(model, bare, accumulate, number, tolerance=1e-5)
            assert all(p.grad is None or p.grad.dtype == torch.float64 for p in model.parameters())
            model.zero_grad()
            bare.zero_grad()

    run_ranks(body, timeout=20)


@in_ranks()
def test_each_rank_turns_the_all_reduce_on_at_its_own_last_batch(rank, world):
    def step(model, rank, number):
        for batches_left in (1 - rank, -rank):
            if isinstance(model, fsdp.FSDPModule):
                model.set_requires_all_reduce(batches_left <= 0)
            layerdrop(model, rank, number) if batches_left >= 0 else oracle.skip_backward(model)
        return torch.zeros(())

    oracle.train(Stack, step, replicas=2)


@in_ranks()
def test_clipping(rank, world):
    model, bare = oracle.twins(Stack)
    oracle.check_step(model, bare, layerdrop, 0)
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, bare)]
    oracle.assert_close(norms[0].full_tensor(), norms[1], "the norm")
    oracle.assert_close(model.head.weight.grad.full_tensor(), bare.head.weight.grad, "the gradient")


@in_ranks()
def test_accumulate_and_clipping_cover_a_unit_that_was_sharded_later(rank, world):
    torch.set_default_dtype(torch.float64)
    bare, x = Stack(), batch()
    model, mesh = copy.deepcopy(bare), oracle.device_mesh()
    later = model.layers.pop(-1)
    fully_shard(model, mesh=mesh)
    output = model(x, [0])
    model.layers.append(fully_shard(later, mesh=mesh))
    oracle.backward(output)
    model.zero_grad()
    for each in flexreduce.accumulate(model, [x] * 3):
        model(each).square().mean().backward()
    bare(x).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(bare.parameters(), 0.01)
    oracle.assert_close(model.clip_grad_norm_(0.01), norm, "the norm")
    assert_gradients(model, gradients_of(bare))


@in_ranks()
def test_selective_checkpoint_around_units_that_differ_by_rank(rank, world):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.mean.dim]
    contexts = partial(create_selective_checkpoint_contexts, saved)

    def step(model, rank, number):
        order = range(DEPTH) if number < 3 else random_layers()
        output = checkpoint(model, batch(), order, use_reentrant=False, context_fn=contexts)
        return oracle.backward(output)

    def inside_the_root(model, rank, number):
        def run_some(_, x):
            for layer in layers:
                x = layer(x)
            return x

        layers = [model.layers[at] for at in random_layers()]
        call = partial(checkpoint, run_some, use_reentrant=False, context_fn=contexts)
        return oracle.backward(model(batch(), [0, 1], call))

    for each in (step, inside_the_root):
        oracle.train(Stack, each, steps=6)


@in_ranks()
def test_checkpoint_wrapper_around_and_inside_units(rank, world):
    def build():
        model = Stack()
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
        return model

    def units(model):
        return [
            *model.layers[:2],
            *(layer._checkpoint_wrapped_module for layer in model.layers[2:]),
        ]

    oracle.train(build, layerdrop, units)


@in_ranks()
def test_whole_model_under_a_reentrant_checkpoint(rank, world):
    def step(model, rank, number):
        return oracle.backward(reentrant(model, batch().requires_grad_(), random_layers()))

    oracle.train(Stack, step)


@in_ranks()
def test_list_of_modules_as_one_unit(rank, world):
    orders = [(0, 1, 2, 3), (2, 3), (0, 2), (1,), ()]
    step = follow(lambda rank, step: orders[rank + step])
    oracle.train(Stack, step, lambda model: [list(model.layers[:2]), *model.layers[2:]])


@in_ranks()
def test_generation_of_different_lengths(rank, world):
    class Generating(Stack):
        def generate(self, x, length):
            for _ in range(length):
                x = self.forward(x, random_layers()).tanh()
            return x

    def step(model, rank, number):
        with torch.inference_mode():
            generated = model.generate(batch(), 1 + 2 * rank).sum().item()
        return generated + layerdrop(model, rank, number)

    model, bare = oracle.twins(Generating)
    fsdp.register_fsdp_forward_method(model, "generate")
    oracle.compare(model, bare, step)


@in_ranks()
def test_models_with_no_common_root(rank, world):
    """Each part is a root. Some ranks call a part that another rank has never run."""

    def step(model, rank, number):
        image = batch() if rank == 1 and number else None
        return oracle.backward(model(batch(), image, task=(rank + number) % 4))

    torch.set_default_dtype(torch.float64)
    bare = Branches()
    model, mesh = copy.deepcopy(bare), oracle.device_mesh()
    for part in model.units():
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    oracle.compare(model, bare, step, steps=6)


@in_ranks()
def test_collectives_of_the_model_between_layers_that_differ(rank, world):
    class Communicating(Stack):
        def forward(self, x, order):
            x = super().forward(x, order[:1])
            oracle.meet(self)
            x.register_hook(lambda _: oracle.meet(self))
            return super().forward(x, order[1:])

    oracle.train(Communicating, lambda m, *_: oracle.backward(m(batch(), random_layers())))


@in_ranks()
def test_autograd_grad_inside_forward(rank, world):
    class Forces(Stack):
        def forward(self, x, order):
            x = x.requires_grad_()
            (force,) = torch.autograd.grad(super().forward(x, order).sum(), x)
            return super().forward(force, order)

    oracle.train(Forces, lambda m, *_: oracle.backward(m(batch(), random_layers())))


@in_ranks()
def test_optimizer_in_backward_sees_no_gradient_that_no_rank_had(rank, world):
    model, _ = oracle.twins(Stack)
    seen = []
    for _ in range(3):
        dense(model, rank, 0)
    for name, param in model.named_parameters():
        param.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    oracle.backward(model(batch(), [0, 3]))
    assert sorted(seen) == sorted(
        name
        for name, _ in model.named_parameters()
        if not name.startswith(("layers.1", "layers.2"))
    )


@in_ranks()
def test_freezing_and_unfreezing(rank, world):
    model, bare = oracle.twins(Stack)
    for trains in (True, False, True):
        for each in (model, bare):
            each.layers[1].requires_grad_(trains)
            each.layers[2].up.requires_grad_(trains)
        oracle.compare(model, bare, dense, steps=3)


@in_ranks()
def test_unshard_by_hand_on_one_rank(rank, world):
    model, bare = oracle.twins(Stack)
    oracle.compare(model, bare, dense, steps=1)
    if rank == 1:
        model.layers[2].unshard(async_op=True).wait()
        oracle.assert_close(model.layers[2].up.weight, bare.layers[2].up.weight, "the weight")
        model.layers[2].reshard()
    oracle.compare(model, bare, layerdrop, steps=1)


@pytest.mark.skipif(not hasattr(fsdp.FSDPModule, "finalize_backward"), reason="new in torch 2.15")
@in_ranks()
def test_manual_finalization(rank, world):
    def step(model, rank, number):
        oracle.set_sync(model, False)
        loss = layerdrop(model, rank, number) + layerdrop(model, rank, number)
        oracle.set_sync(model, True)
        if isinstance(model, fsdp.FSDPModule):
            model.finalize_backward()
        return loss

    model, bare = oracle.twins(Stack)
    model.set_manual_backward_finalization(True)
    oracle.compare(model, bare, step)


@in_ranks()
def test_beside_a_replicated_model(rank, world):
    model, bare = oracle.twins(Stack)
    critic = Layer()
    wrapped = FlexDDP(copy.deepcopy(critic))

    def step(model, rank, number):
        head = wrapped if isinstance(model, fsdp.FSDPModule) else critic
        return oracle.backward(head(model(batch(), random_layers())))

    oracle.check_step(model, bare, step, 0)
    for got, summed in zip(wrapped.parameters(), critic.parameters(), strict=True):
        oracle.assert_close(got.grad, summed.grad / world, "the critic's gradient")


@in_ranks()
def test_replicated_model_with_a_sharded_optimizer(rank, world):
    _, bare = oracle.twins(Stack)
    model = FlexDDP(copy.deepcopy(bare))
    ours = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    theirs = torch.optim.AdamW(bare.parameters(), lr=0.01)
    for number in range(4):
        oracle.replay(layerdrop, model, rank, number)
        for at in range(world):
            torch.manual_seed(1000 * (number + 1) + at)
            (mse(bare(batch(), random_layers())) / world).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    for got, want in zip(model.parameters(), bare.parameters(), strict=True):
        oracle.assert_close(got, want, "a weight")


@in_ranks()
def test_steady_step_has_four_exchanges_and_prefetches_as_fsdp2_does(rank, world):
    def order_of_events(shard):
        events, model = [], Stack()
        for unit in [*model.layers, model]:
            shard(unit, mesh=oracle.device_mesh())
        for index, layer in enumerate(model.layers):
            layer.up.register_full_backward_hook(lambda *_, i=index: events.append(f"compute {i}"))
        for _ in range(3):
            dense(model, rank, 0)
        events.clear()
        module = fsdp._fully_shard._fsdp_param_group

        def noting(name):
            original = getattr(module, name)

            def call(params, *args, **kwargs):
                events.append(f"{name} {params[0]._param_fqn}")
                return original(params, *args, **kwargs)

            return mock.patch.object(module, name, call)

        with (
            noting("foreach_all_gather"),
            noting("foreach_reduce"),
            spy_on(MeshChannel, "exchange") as exchange,
        ):
            dense(model, rank, 0)
        return events, exchange.call_count

    native, _ = order_of_events(fsdp.fully_shard)
    assert order_of_events(fully_shard) == (native, 4)


@in_ranks(world=3)
def test_each_unit_travels_once_per_pass_when_ranks_skip_layers(rank, world):
    model, _ = oracle.twins(Stack)
    orders = [(0, 3), (1, 3), (0, 1)]
    with spy_on(Runner, "run") as run:
        oracle.backward(model(batch(), orders[rank]))
    ran = [(type(call.args[1]).__name__, call.args[2].name) for call in run.call_args_list]
    for name in ("'layers.0'", "'layers.1'", "'layers.3'"):
        assert (ran.count(("Gather", name)), ran.count(("Reduce", name))) == (2, 1)
    assert not any(name == "'layers.2'" for _, name in ran)


@in_ranks()
def test_order_of_running_is_learnt_when_it_is_not_that_of_definition(rank, world):
    model, _ = oracle.twins(Stack)
    for _ in range(2):
        with spy_on(Unit, "reduce") as reduce, spy_on(Runner, "run") as run:
            oracle.backward(model(batch(), (3, 0, 1) if rank else (0, 1)))
    assert (reduce.call_count, run.call_count) == (4, 4 + 7)


@in_ranks()
def test_collectives_stop_asking_once_no_rank_has_a_model(rank, world):
    model, _ = oracle.twins(Stack)
    dense(model, rank, 0)
    del model
    gc.collect()
    with spy_on(MeshChannel, "exchange") as exchange:
        for _ in range(3):
            dist.barrier()
    assert exchange.call_count == 1


@in_ranks()
def test_collective_of_a_backward_does_not_keep_a_deleted_model(rank, world):
    """Gloo's handle has a copy of the thread's state, and its worker may let go of that late."""
    model, _ = oracle.twins(Stack)
    output, handles = model(batch(), range(DEPTH)), []
    output.register_hook(lambda _: handles.append(dist.all_reduce(torch.ones(1), async_op=True)))
    mse(output).backward()
    handles[0].wait()
    reference = weakref.ref(model)
    del model, output
    gc.collect()
    assert reference() is None
