"""Train a small mixture of experts from scratch, with expert parallelism.

    torchrun --standalone --nproc-per-node 4 examples/experts.py [--sharded]

It learns to predict the bytes of Python's reference manual. Each pair of ranks splits every layer's
experts, and tokens travel to the rank that has theirs. An expert that gets no token is not called,
so the ranks' graphs differ.
"""

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from flexreduce import FlexDDP, fully_shard

WIDTH, DEPTH, LENGTH = 64, 2, 64
BALANCE_WEIGHT = 0.01


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
        ctx.reverse = sent, received, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.reverse), None, None, None


class Experts(nn.ModuleDict):
    """This rank's experts, by their numbers in the whole model."""

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        result = 0 * x  # A rank that got no tokens still has to take part in backward.
        for number, expert in self.items():
            if len(rows := (choices == int(number)).nonzero()[:, 0]):
                result = result.index_add(0, rows, expert(x[rows]))
        return result


class Layer(nn.Module):
    def __init__(self, experts: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.router, self.group = nn.Linear(WIDTH, experts), group
        # Every rank makes all experts, so that one seed gives each its own weights.
        everyones = [
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(experts)
        ]
        own = range(group.rank(), experts, group.size())
        self.experts = Experts({str(number): everyones[number] for number in own})

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns the loss that keeps the experts' loads even."""
        h, future = self.norms[0](x), x.new_ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        x = x + self.attention(h, h, h, attn_mask=future, need_weights=False)[0]
        h = self.norms[1](x).flatten(0, 1)
        chances = self.router(h).softmax(-1)
        weights, choices = chances.max(-1)
        loads = functional.one_hot(choices, chances.shape[1]).float().mean(0)
        imbalance = len(loads) * (loads * chances.mean(0)).sum()
        return x + (weights[:, None] * self.run_experts(h, choices)).view_as(x), imbalance

    def run_experts(self, h: Tensor, choices: Tensor) -> Tensor:
        group, owners = self.group, choices % self.group.size()
        order, ones = owners.argsort(stable=True), [1] * group.size()
        counts = torch.bincount(owners, minlength=group.size())
        sent, received = counts.tolist(), AllToAll.apply(counts, ones, ones, group).tolist()
        arrived = [AllToAll.apply(each[order], received, sent, group) for each in (h, choices)]
        return AllToAll.apply(self.experts(*arrived), sent, received, group)[order.argsort()]


class Model(nn.Module):
    def __init__(self, experts: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.table, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers: Any = nn.ModuleList(Layer(experts, group) for _ in range(DEPTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        x, imbalances = self.table(text[:, :-1]) + self.positions.weight, []
        for layer in self.layers:
            x, imbalance = layer(x)
            imbalances.append(imbalance)
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
        return loss, torch.stack(imbalances).mean()


def load_batches(rows: int) -> Tensor:
    """This rank's batches of rows of bytes."""
    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
    everyones = text.unfold(0, LENGTH + 1, LENGTH)
    everyones = everyones[
        torch.randperm(len(everyones), generator=torch.Generator().manual_seed(0))
    ]
    batches = everyones.unfold(0, rows * dist.get_world_size(), rows * dist.get_world_size())
    return batches.transpose(1, 2)[:, dist.get_rank() :: dist.get_world_size()]


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: Tensor) -> float:
    loss = torch.stack([model(batch)[0] for batch in batches]).mean()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sharded", action="store_true", help="use fully_shard, and not FlexDDP")
    parser.add_argument("--experts", type=int, default=16, help="in each layer")
    parser.add_argument("--expert-parallel", type=int, default=2, help="ranks that split them")
    parser.add_argument("--rows", type=int, default=4, help=f"of {LENGTH} bytes, for each rank")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    device, world = "cuda" if torch.cuda.is_available() else "cpu", int(os.environ["WORLD_SIZE"])
    shape = world // arguments.expert_parallel, arguments.expert_parallel
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicas", "tokens"))
    torch.manual_seed(0)
    module = Model(arguments.experts, mesh.get_group("tokens")).to(device)
    model: nn.Module = module
    if arguments.sharded:
        everyone = init_device_mesh(device, (world,))
        for layer in module.layers:
            fully_shard(layer.experts, mesh=mesh["replicas"])
            layer.experts.set_gradient_divide_factor(world)  # They see the tokens of all ranks.
            layer.experts.set_force_sum_reduction_for_comms(True)
            fully_shard(layer, mesh=everyone)
        fully_shard(module, mesh=everyone)
    else:
        model = FlexDDP(
            module, expert_groups={each.experts: mesh["replicas"] for each in module.layers}
        )
    # One step of AdamW cannot take the DTensors of two meshes together.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    batches = load_batches(arguments.rows).to(device)
    held_out, training = batches[:4], batches[4:]
    before, idle = held_out_loss(model, held_out), torch.zeros((), device=device)
    for step in range(arguments.steps):
        loss, imbalance = model(training[step % len(training)])
        (loss + BALANCE_WEIGHT * imbalance).backward()
        idle += sum(
            each[0].weight.grad is None
            for layer in module.layers
            for each in layer.experts.values()
        )
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1:3}/{arguments.steps}   loss {loss.item():.3f}", flush=True)
    after = held_out_loss(model, held_out)

    if isinstance(model, FlexDDP):
        model.check_replicas()
    dist.all_reduce(idle, group=mesh.get_group("tokens"))
    if dist.get_rank() == 0:
        print(f"Held-out loss: {before:.3f} -> {after:.3f}")
        share = idle.item() / (arguments.steps * DEPTH * arguments.experts)
        print(f"Experts with no token on any rank, which the optimizer left alone: {share:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
