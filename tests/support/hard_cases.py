"""More scenarios in the form of `cases`, each aimed at one way for a reducer to be wrong."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from support.cases import (
    DEPTH,
    WIDTH,
    Gan,
    Net,
    Scripted,
    SharedScale,
    SparseTables,
    ThreeHeads,
    batch,
    block,
    case,
    mse,
    narrow,
    no_sync,
    random_layers,
    reentrant,
)


class Replay(torch.autograd.Function):
    """A hand-written checkpoint, which the reducer does not know by name."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(grad)
        return None, x.grad


def sync_by_hand(model, raw):
    if model is not raw:
        model.sync_gradients()


@case(Net)
def custom_function_calls_backward(model, raw, rank, step):
    mse(model(batch(), path=random_layers() + random_layers(), run=Replay.apply)).backward()


@case(Scripted)
def checkpoints_nested_past_the_engine_limit(model, raw, rank, step):
    def nest(net, depth, x):
        x = net.layers[depth % DEPTH](x)
        return reentrant(partial(nest, net, depth - 1), x) if depth else x

    depth = 64 if step == 3 else 2  # The cost grows with the square of the depth.
    mse(model(batch(), lambda net, x: nest(net, depth, net.stem(x)))).backward()


@case(Net)
def hook_runs_a_backward_on_a_sent_layer(model, raw, rank, step):
    @torch.enable_grad()
    def extra(gradient):
        raw.heads[0](gradient.new_ones(2, WIDTH)).square().sum().backward()

    def run(layer, x):
        if layer is raw.layers[0] and (rank + step) % 3 == 0:
            x.register_hook(extra)
        return layer(x)

    mse(model(batch(), run=run)).backward()


@case(ThreeHeads, set_to_none=False)
def zeroed_not_cleared(model, raw, rank, step):
    mse(model(batch(), head=(rank + step) % 2, path=random_layers() * 2, run=reentrant)).backward()


@case(Net)
def one_rank_skips_backward(model, raw, rank, step):
    loss = mse(model(batch()))
    if rank == step % 3:
        sync_by_hand(model, raw)
    else:
        loss.backward()


@case(lambda: nn.Sequential(block(), nn.BatchNorm1d(WIDTH), Net()))
def one_rank_skips_the_whole_step_with_buffers(model, raw, rank, step):
    if rank == step % 3:
        sync_by_hand(model, raw)
    else:
        mse(model(batch())).backward()


@case(lambda: nn.Sequential(block(), nn.BatchNorm1d(WIDTH), Net()))
def forward_counts_differ_with_buffers(model, raw, rank, step):
    loss = sum(mse(model(batch())) for _ in range(1 + (rank + step) % 3))
    if rank == step % 2:
        with torch.no_grad():
            model(batch())
    loss.backward()


@case(Net)
def wrapper_bypassed_then_synced(model, raw, rank, step):
    mse(raw(batch(), path=random_layers())).backward()
    sync_by_hand(model, raw)


@case(Net)
def backwards_in_reverse_order_of_forwards(model, raw, rank, step):
    losses = [mse(model(batch(), path=random_layers())) for _ in range(3)]
    for loss in reversed(losses):
        loss.backward()


@case(Net)
def repeat_on_one_rank_under_no_sync(model, raw, rank, step):
    output = model(batch())
    mse(output).backward(retain_graph=True)
    if rank == 0:
        with no_sync(model, raw):
            mse(output).backward()
    sync_by_hand(model, raw)


@case(Net)
def autograd_grad_on_one_rank(model, raw, rank, step):
    output = model(batch())
    if rank == 0:
        torch.autograd.grad(output.sum(), list(raw.parameters()), retain_graph=True)
    mse(output).backward()


@case(Net)
def inputs_differ_per_rank(model, raw, rank, step):
    mse(model(batch())).backward(inputs=list(raw.layers[(rank + step) % DEPTH].parameters()))


@case(Scripted)
def output_view_edited_in_place(model, raw, rank, step):
    def body(net, x):
        return (2 * x if rank == 0 else Net.forward(net, x))[:2]

    mse(model(batch().requires_grad_(), body).mul_(3)).backward()


@case(Scripted)
def output_is_a_parameter(model, raw, rank, step):
    def body(net, x):
        return net.heads[0].bias if rank == step % 2 else Net.forward(net, x)

    mse(model(batch(), body)).backward()


@case(Net)
def loss_on_parameters_alone_on_one_rank(model, raw, rank, step):
    output = model(batch())
    mse(raw.stem[0].weight if rank == step % 2 else output).backward()


@case(Scripted)
def parameters_share_one_gradient_tensor(model, raw, rank, step):
    def body(net, x):
        return x @ sum(layer[0].weight for layer in net.layers)

    for micro in range(2):
        with no_sync(model, raw, micro < step % 2):
            mse(model(batch(), body)).backward()


@case(Net)
def gradient_assigned_by_hand(model, raw, rank, step):
    if rank == step % 2:
        raw.layers[0][0].weight.grad = torch.randn(WIDTH, WIDTH).t()
    mse(model(batch(), path=[1, 2, 3] if step % 3 else range(DEPTH))).backward()


@case(ThreeHeads)
def gradient_hooks_of_the_user(model, raw, rank, step):
    def clamp(parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    doubling = raw.stem[0].weight.register_hook(lambda grad: 2 * grad)
    with doubling, raw.heads[0].weight.register_post_accumulate_grad_hook(clamp):
        mse(model(batch())).backward()


@case(SparseTables)
def table_is_sparse_on_some_ranks_and_dense_on_others(model, raw, rank, step):
    loss = mse(model(torch.randint(12, (4,)), [0, 1]))
    if rank == step % 3:
        loss = loss + raw.tables[0].weight.square().sum()
    loss.backward()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
        self.weights = nn.ParameterList(torch.randn(5, 3).to(kind) for kind in kinds * 2)
        self.empty, self.scalar = nn.Parameter(torch.zeros(0, 3)), nn.Parameter(torch.ones(()))
        self.transposed = nn.Parameter(torch.randn(3, 5).t())

    def forward(self):
        used = [weight for weight in self.parameters() if torch.rand(()) < 0.7]
        terms = [(weight * torch.randn_like(weight)).sum().real.double() for weight in used]
        return sum(terms, torch.zeros((), requires_grad=True))


@case(Mixed)
def mixed_dtypes_and_shapes(model, raw, rank, step):
    model().backward()


def cast_midway(net, step):
    net.to(torch.float32 if step in (2, 3) else torch.float64)


@case(Net, before_step=cast_midway)
def cast_after_wrap(model, raw, rank, step):
    x = batch().to(raw.stem[0].weight.dtype)
    mse(model(x, path=random_layers() * 2, run=reentrant)).backward()


def replace_head(net, step):
    if step in (2, 4):
        net.heads[0] = nn.Linear(WIDTH, WIDTH + step // 4)
    if step == 3:
        del net.layers[0]


@case(Net, before_step=replace_head)
def layers_replaced_and_removed(model, raw, rank, step):
    mse(model(batch(), path=range(len(raw.layers)))).backward()


@case(Net)
def frozen_on_one_rank(model, raw, rank, step):
    raw.layers[step % DEPTH].requires_grad_(rank != 0)
    mse(model(batch())).backward()
    raw.requires_grad_(True)


@case(Gan, wrap_separately=("generator", "critic"))
def two_wrappers_in_a_different_order_per_rank(model, raw, rank, step):
    first, second = [model.generator, model.critic][:: 1 if (rank + step) % 2 else -1]
    mse(
        second(first(batch(), path=random_layers()), path=random_layers(), run=reentrant)
    ).backward()


def tied_gan():
    gan = Gan()
    gan.critic.stem = gan.generator.heads[0]
    return gan


@case(tied_gan, wrap_separately=("generator", "critic"))
def two_wrappers_share_a_layer(model, raw, rank, step):
    mse(model.critic(model.generator(batch()))).backward()


@case(Net)
def collective_first_appears_late(model, raw, rank, step):
    def run(layer, x):
        return layer(SharedScale.apply(x) if step >= 3 and layer is raw.layers[0] else x)

    mse(model(batch(), path=[0, *random_layers()[1:]], run=run)).backward()


@case(Net)
def collective_in_a_tensor_hook(model, raw, rank, step):
    def run(layer, x):
        if layer is raw.layers[0] and model is not raw:
            x.register_hook(lambda gradient: dist.all_reduce(gradient.new_ones(5)))
        return layer(x)

    mse(model(batch(), path=[0, *random_layers()[1:]], run=run)).backward()


@case(Net)
def cast_weights(model, raw, rank, step):
    mse(model(batch(), run=narrow)).backward()


@case(Net)
def cast_weights_dropped_and_repeated(model, raw, rank, step):
    mse(model(batch(), path=random_layers() + random_layers(), run=narrow)).backward()


@case(Net, set_to_none=False)
def cast_weights_into_zeroed_gradients(model, raw, rank, step):
    mse(model(batch(), path=random_layers(), run=narrow)).backward()


@case(Net)
def cast_weights_accumulated(model, raw, rank, step):
    for left in reversed(range(1 + (rank + step) % 3)):
        with no_sync(model, raw, enabled=left > 0):
            mse(model(batch(), path=random_layers(), run=narrow)).backward()


@case(Net)
def cast_weights_also_under_a_checkpoint(model, raw, rank, step):
    runners = iter([lambda layer, x: reentrant(narrow, layer, x), narrow, narrow])
    mse(model(batch(), path=[3, rank % 3, 3], run=lambda *each: next(runners)(*each))).backward()


@case(Net)
def cast_weights_with_hooks(model, raw, rank, step):
    """Each hook changes a gradient, and is put on its layer only once backward has begun."""
    handles = []

    def triple(parameter):
        parameter.grad.mul_(3)

    def hook_the_layers(_):
        first, second, third = (layer[0].weight for layer in raw.layers[:3])
        handles.append(first.register_hook(lambda grad: grad * 2))
        handles.append(second.register_post_accumulate_grad_hook(triple))
        handles.append(casts[third].register_prehook(lambda grads: (grads[0] * 5,)))

    def run(layer, x):
        weight = layer[0].weight.float()
        casts[layer[0].weight] = weight.grad_fn
        if layer is raw.layers[3]:
            x.register_hook(hook_the_layers)
        return nn.functional.linear(x.float(), weight).to(x.dtype)

    casts = {}
    mse(model(batch(), run=run)).backward()
    for handle in handles:
        handle.remove()
