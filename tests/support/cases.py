"""Toy scenarios taken from the ways people really train with data parallelism.

A case is ``step(model, raw, rank, step)``: the forwards and backwards of one optimizer
step. ``model`` is the wrapper (or the bare module, for the oracle) and ``raw`` is the
module inside it. The oracle seeds torch from (rank, step) before each call and makes
float64 the default dtype. Backward does not inherit a default device, so code that runs in
it takes its device from a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8
DEPTH = 4

Step = Callable[[Any, Any, int, int], None]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], nn.Module]
    step: Step
    before_step: Callable[[Any, int], None] | None = None  # Same edit on every rank.
    wrap_separately: tuple[str, ...] = ()  # Children that each get their own wrapper.
    set_to_none: bool = True
    seed_per_rank: bool = False


def case(build: Callable[[], nn.Module], **options: Any) -> Callable[[Step], Case]:
    return lambda step: Case(step.__name__, build, step, **options)


def batch(rows: int = 4) -> Tensor:
    return torch.randn(rows, WIDTH)


def mse(output: Tensor) -> Tensor:
    return (output - torch.randn_like(output)).square().mean()


def random_layers() -> list[int]:
    return [i for i in range(DEPTH) if torch.rand(()) < 0.5]


def no_sync(model: Any, raw: nn.Module, enabled: bool = True) -> AbstractContextManager:
    return model.no_sync() if enabled and model is not raw else nullcontext()


def block() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def direct(layer: Callable, x: Tensor) -> Tensor:
    return layer(x)


def narrow(layer: nn.Sequential, x: Tensor) -> Tensor:
    """A block in float32, whose weights are cast as autocast would cast float32 ones."""
    weight, bias = layer[0].weight.float(), layer[0].bias.float()
    return nn.functional.linear(x.float(), weight, bias).tanh().to(x.dtype)


reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


class Net(nn.Module):
    """Stem, residual layers and heads. The caller picks which run, and how."""

    def __init__(self, heads: int = 1) -> None:
        super().__init__()
        self.stem = block()
        self.layers = nn.ModuleList(block() for _ in range(DEPTH))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(heads))

    def encode(self, x: Tensor, path: Iterable[int] = range(DEPTH), run=direct) -> Tensor:
        x = self.stem(x)
        for index in path:
            x = x + run(self.layers[index], x)
        return x

    def forward(self, x: Tensor, head: int = 0, **how: Any) -> Tensor:
        return self.heads[head](self.encode(x, **how))


class Scripted(Net):
    """A Net whose forward is given by the case, as ``body(module, x)``."""

    def forward(self, x: Tensor, body: Callable[[Any, Tensor], Any]) -> Any:
        return body(self, x)


def all_heads(net: Net, x: Tensor) -> list[Tensor]:
    hidden = net.encode(x)
    return [head(hidden) for head in net.heads]


ThreeHeads = partial(Net, heads=3)
TwoOutputs = partial(Scripted, heads=2)


# Ordinary training, which no replacement may break.


@case(Net)
def plain(model, raw, rank, step):
    mse(model(batch())).backward()


@case(Net, seed_per_rank=True)
def init_differs_per_rank(model, raw, rank, step):
    mse(model(batch())).backward()


def tied_net() -> nn.Module:
    net = Net()
    net.heads[0].weight = net.stem[0].weight
    return net


@case(tied_net)
def tied_weights(model, raw, rank, step):
    mse(model(batch())).backward()


def channels_last_net() -> nn.Module:
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 1))
    return net.to(memory_format=torch.channels_last)


@case(channels_last_net)
def channels_last(model, raw, rank, step):
    mse(model(torch.randn(2, 3, 6, 6))).backward()


@case(Net)
def zero_grad_after_forward(model, raw, rank, step):
    loss = mse(model(batch()))
    raw.zero_grad()
    loss.backward()


@case(Net)
def eval_on_one_rank(model, raw, rank, step):
    if rank == 0:
        with torch.no_grad():
            model(batch())
    mse(model(batch())).backward()


# Parameters that get no gradient.


@case(ThreeHeads)
def unused_always(model, raw, rank, step):
    mse(model(batch())).backward()


@case(ThreeHeads)
def unused_per_step(model, raw, rank, step):
    mse(model(batch(), head=step % 3)).backward()


@case(ThreeHeads)
def task_head_per_rank(model, raw, rank, step):
    mse(model(batch(), head=(rank + step) % 3)).backward()


@case(Net)
def layerdrop(model, raw, rank, step):
    mse(model(batch(), path=random_layers())).backward()


@case(Net)
def layer_order_per_rank(model, raw, rank, step):
    mse(model(batch(), path=torch.randperm(DEPTH).tolist())).backward()


@case(Scripted)
def moe_idle_experts(model, raw, rank, step):
    def route(net, x):
        gate, choice = net.heads[0](x)[:, :DEPTH].softmax(-1).max(-1)
        x = net.stem(x)
        out = torch.zeros_like(x)
        for expert in choice.unique().tolist():
            rows = choice == expert
            out[rows] = gate[rows, None] * net.layers[expert](x[rows])
        return out

    mse(model(batch(2), route)).backward()


@case(Scripted)
def no_parameter_used_on_one_rank(model, raw, rank, step):
    body = (lambda net, x: 2 * x) if rank == step % 3 else Net.forward
    mse(model(batch().requires_grad_(), body)).backward()


@case(Scripted)
def constant_loss_from_forward(model, raw, rank, step):
    """With no targets in the batch, forward returns a zero that is tied to nothing."""

    def loss(net, x):
        if rank == step % 3:
            return torch.zeros((), requires_grad=True)
        return mse(Net.forward(net, x))

    model(batch(), loss).backward()


class DropGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@case(Net)
def function_returns_no_gradient(model, raw, rank, step):
    def run(layer, x):
        return DropGradient.apply(layer(x)) if layer is raw.layers[1] else layer(x)

    mse(model(batch(), run=run)).backward()


class SparseTables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(12, WIDTH, sparse=True) for _ in range(3))
        self.net = Net()

    def forward(self, ids: Tensor, tables: Iterable[int], scale: float | None = None) -> Tensor:
        rows = [self.tables[i](ids) for i in tables]
        return self.net(sum(rows if scale is None else [scale * row for row in rows]))


@case(SparseTables)
def sparse_embeddings(model, raw, rank, step):
    """Scaling each table's output gives each gradient its own storage."""
    mse(model(torch.randint(12, (4,)), range(3), scale=0.5)).backward()


@case(SparseTables)
def sparse_embeddings_summed(model, raw, rank, step):
    """Autograd hands all three tables the same values tensor, so in-place scaling is unsafe."""
    mse(model(torch.randint(12, (4,)), range(3))).backward()


@case(SparseTables)
def sparse_embedding_unused(model, raw, rank, step):
    mse(model(torch.randint(12, (4,)), [(rank + step) % 3])).backward()


# The loss does not line up with what forward returned.


@case(TwoOutputs)
def output_not_in_loss(model, raw, rank, step):
    mse(model(batch(), all_heads)[0]).backward()


@case(Net)
def loss_on_hooked_activation(model, raw, rank, step):
    seen = []
    with raw.layers[1].register_forward_hook(lambda module, args, out: seen.append(out)):
        model(batch())
    mse(seen[0]).backward()


@case(Scripted)
def output_in_custom_object(model, raw, rank, step):
    def body(net, x):
        return SimpleNamespace(logits=Net.forward(net, x))

    mse(model(batch(), body).logits).backward()


@case(partial(Net, heads=2))
def parameter_outside_forward(model, raw, rank, step):
    mse(raw.heads[1](model(batch()))).backward()


# Checkpointing, and other backward passes that run inside a backward pass.


@case(Net)
def non_reentrant_shared_layerdrop(model, raw, rank, step):
    mse(model(batch(), path=random_layers() * 2, run=non_reentrant)).backward()


@case(Net)
def reentrant_once(model, raw, rank, step):
    mse(model(batch(), run=reentrant)).backward()


@case(ThreeHeads)
def reentrant_with_unused(model, raw, rank, step):
    mse(model(batch(), run=reentrant)).backward()


@case(Net)
def reentrant_layerdrop(model, raw, rank, step):
    mse(model(batch(), path=random_layers(), run=reentrant)).backward()


@case(Net)
def reentrant_shared_layer(model, raw, rank, step):
    mse(model(batch(), path=[0, 1, 2, 3, 1, 1], run=reentrant)).backward()


@case(Net)
def reentrant_reuse_grows_late(model, raw, rank, step):
    """After several identical steps, one rank runs the last layer one more time."""
    extra = [3] if (rank, step) == (1, 4) else []
    mse(model(batch(), path=[*extra, 0, 1, 2, 3], run=reentrant)).backward()


@case(Scripted)
def reentrant_nested(model, raw, rank, step):
    def body(net, x):
        inner = partial(Net.forward, net, path=[0, 1, 2, 3, 0], run=reentrant)
        return reentrant(inner, x)

    mse(model(batch().requires_grad_(), body)).backward()


@case(Net)
def wrapper_inside_checkpoint(model, raw, rank, step):
    """Unrolling a model twice, with each whole call checkpointed."""
    mse(reentrant(model, reentrant(model, batch().requires_grad_()))).backward()


class SharedScale(torch.autograd.Function):
    """An identity that talks to the other ranks in both directions, like SyncBatchNorm."""

    @staticmethod
    def one(device: torch.device) -> Tensor:
        count = torch.ones(3, device=device)
        dist.all_reduce(count)
        return count.mean() / dist.get_world_size()

    @staticmethod
    def forward(ctx, x):
        return x * SharedScale.one(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * SharedScale.one(grad.device)


@case(partial(Scripted, heads=3))
def collective_inside_backward(model, raw, rank, step):
    def body(net, x):
        hidden = SharedScale.apply(net.encode(x))
        chosen = net.heads if (rank + step) % 2 else net.heads[:1]
        return sum(head(hidden) for head in chosen)

    mse(model(batch(), body)).backward()


# Forwards and backwards that do not pair up one to one.


@case(Net)
def two_forwards(model, raw, rank, step):
    mse(model(batch()) * model(batch())).backward()


@case(ThreeHeads)
def two_forwards_different_heads(model, raw, rank, step):
    mse(model(batch(), head=0) * model(batch(), head=1)).backward()


@case(lambda: nn.Sequential(block(), nn.BatchNorm1d(WIDTH), Net()))
def two_forwards_batchnorm(model, raw, rank, step):
    mse(model(batch()) * model(batch())).backward()


def adapter_net() -> nn.Module:
    net = Net().requires_grad_(False)
    net.layers.requires_grad_(True)
    return net


@case(adapter_net)
def two_forwards_reentrant_adapters(model, raw, rank, step):
    """As with LoRA, every trainable parameter sits inside a checkpoint."""
    chosen, rejected = (model(batch().requires_grad_(), run=reentrant) for _ in range(2))
    mse(chosen - rejected).backward()


@case(Net)
def retain_graph_two_losses(model, raw, rank, step):
    output = model(batch())
    mse(output).backward(retain_graph=True)
    mse(output).backward()


@case(Net)
def all_ranks_skip_backward(model, raw, rank, step):
    loss = mse(model(batch()))
    if step % 3 != 1:
        loss.backward()


@case(Net)
def all_ranks_retry_failed_backward(model, raw, rank, step):
    def fail(grad):
        raise MemoryError

    def run(layer, x):
        if layer is raw.layers[1]:
            x.register_hook(fail)
        return layer(x)

    if step == 3:
        with suppress(MemoryError):
            mse(model(batch(8), run=run)).backward()
        raw.zero_grad()
    mse(model(batch())).backward()


def cached_loss(model: Any, chunks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    with torch.no_grad():
        embeddings = [model(chunk) for chunk in chunks]
    joined = torch.cat([e.requires_grad_() for e in embeddings])
    loss = mse(joined @ joined.T)
    return loss, list(torch.autograd.grad(loss, embeddings))


@case(Net)
def gradient_cache(model, raw, rank, step):
    chunks = [batch(2) for _ in range(3)]
    _, grads = cached_loss(model, chunks)
    for chunk, grad in zip(chunks, grads, strict=True):
        with no_sync(model, raw, chunk is not chunks[-1]):
            model(chunk).backward(grad)


@case(Net)
def gradient_cache_inside_hook(model, raw, rank, step):
    chunks = [batch(2) for _ in range(3)]
    loss, grads = cached_loss(model, chunks)

    @torch.enable_grad()
    def replay(_):
        for chunk, grad in zip(chunks, grads, strict=True):
            model(chunk).backward(grad)

    handle = loss.detach().requires_grad_()
    handle.register_hook(replay)
    handle.backward()


# Gradient accumulation.


@case(Net)
def accumulate(model, raw, rank, step):
    for micro in range(3):
        with no_sync(model, raw, micro < 2):
            mse(model(batch())).backward()


@case(Net)
def accumulate_count_per_rank(model, raw, rank, step):
    for remaining in reversed(range(1 + (rank + step) % 3)):
        with no_sync(model, raw, remaining > 0):
            mse(model(batch())).backward()


@case(ThreeHeads)
def accumulate_varying_usage(model, raw, rank, step):
    for micro in range(2):
        with no_sync(model, raw, micro == 0):
            mse(model(batch(), head=(step + micro) % 3, path=random_layers())).backward()


@case(ThreeHeads)
def accumulate_syncing_each_time(model, raw, rank, step):
    for micro in range(2):
        mse(model(batch(), head=(step + micro) % 3, path=random_layers())).backward()


# Other ways to ask autograd for gradients.


def input_gradient(model: Any, create_graph: bool) -> tuple[Tensor, Tensor]:
    x = batch().requires_grad_()
    output = model(x)
    return output, torch.autograd.grad(output.sum(), x, create_graph=create_graph)[0]


@case(Net)
def gradient_penalty(model, raw, rank, step):
    output, slope = input_gradient(model, create_graph=True)
    (mse(output) + slope.square().mean()).backward()


@case(Net)
def loss_on_input_gradient_only(model, raw, rank, step):
    """Force fitting or lazy R1: the last bias drops out of the loss."""
    mse(input_gradient(model, create_graph=True)[1]).backward()


@case(Net)
def backward_with_inputs(model, raw, rank, step):
    subset = raw.layers if step % 2 else raw.heads
    mse(model(batch())).backward(inputs=list(subset.parameters()))


@case(Net)
def backward_with_create_graph(model, raw, rank, step):
    mse(model(batch())).backward(create_graph=True)


# The set of trainable parameters changes after wrapping.


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = Net()
        self.critic = Net()

    def forward(self, noise: Tensor, real: Tensor | None = None) -> Tensor:
        return gan_loss(self, noise, real)


def gan_loss(nets: Any, noise: Tensor, real: Tensor | None = None) -> Tensor:
    fake = nets.generator(noise)
    if real is None:
        return -nets.critic(fake).tanh().mean()
    return (nets.critic(fake.detach()).tanh() - nets.critic(real).tanh()).mean()


def gan_step(loss: Callable[..., Tensor], raw: Gan) -> None:
    raw.critic.requires_grad_(False)
    loss(batch()).backward()
    raw.critic.requires_grad_(True)
    raw.generator.requires_grad_(False)
    loss(batch(), batch()).backward()
    raw.generator.requires_grad_(True)


@case(Gan)
def gan_one_wrapper(model, raw, rank, step):
    gan_step(model, raw)


@case(Gan, wrap_separately=("generator", "critic"))
def gan_two_wrappers(model, raw, rank, step):
    gan_step(partial(gan_loss, model), raw)


def frozen_net() -> nn.Module:
    net = Net()
    net.layers.requires_grad_(False)
    return net


@case(frozen_net, before_step=lambda net, step: net.layers.requires_grad_(step >= 3))
def unfreeze_after_wrap(model, raw, rank, step):
    mse(model(batch())).backward()


def grow(net: Net, step: int) -> None:
    if step == 3:
        net.layers.append(block())


@case(Net, before_step=grow)
def layer_added_after_wrap(model, raw, rank, step):
    mse(model(batch(), path=range(len(raw.layers)))).backward()
