"""A mixture of experts whose dense layers can be tensor parallel, and the ways to spread it."""

import copy
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP, fully_shard
from support.oracle import TINY_BUCKETS, assert_gradients, gradients_of, mean_of

WIDTH, TOKENS, DEPTH = 4, 6, 3
SPLIT_DIMENSIONS = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, received, sent, group):
        ctx.reverse = sent, received, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.reverse), None, None, None


class Ring(torch.autograd.Function):
    """Passes a tensor on in backward, as ring attention does, and leaves the gradient alone."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        group = ctx.group
        after, before = ((group.rank() + step) % group.size() for step in (1, -1))
        mine, theirs = grad.new_full((3,), group.rank()), grad.new_empty(3)
        calls = [
            dist.P2POp(dist.isend, mine, group=group, group_peer=after),
            dist.P2POp(dist.irecv, theirs, group=group, group_peer=before),
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return grad + (theirs - before).sum(), None


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.tensor([1.5]))  # Its gradient comes as a partial sum.

    def forward(self, x):
        return x + self.down((self.gain * self.up(x)).tanh())


class Experts(nn.ModuleDict):
    def forward(self, x, choices):
        result = 0 * x  # A rank that got no tokens still has to send gradients back.
        for key, expert in self.items():
            if len(rows := (choices == int(key)).nonzero()[:, 0]):
                result = result.index_add(0, rows, expert(x[rows]))
        return result


class Mixture(nn.Module):
    """With a `group`, expert number e is on that group's rank e % size."""

    group = None

    def __init__(self, count):
        super().__init__()
        self.router = nn.Linear(WIDTH, count)
        self.experts = Experts(
            {
                str(at): nn.Sequential(
                    nn.Linear(WIDTH, 3 + at), nn.Tanh(), nn.Linear(3 + at, WIDTH)
                )
                for at in range(count)
            }
        )

    def forward(self, x, choices, has_ring):
        weights = self.router(x).softmax(-1).gather(1, choices[:, None])
        if self.group is None:
            return x + weights * self.experts(x, choices)
        group, owners = self.group, choices % self.group.size()
        if has_ring:
            x = Ring.apply(x, group)
        order, ones = owners.argsort(stable=True), [1] * group.size()
        sent = torch.bincount(owners, minlength=group.size())
        sent, received = sent.tolist(), AllToAll.apply(sent, ones, ones, group).tolist()
        arrived = [AllToAll.apply(each[order], received, sent, group) for each in (x, choices)]
        results = AllToAll.apply(self.experts(*arrived), sent, received, group)
        return x + weights * results[order.argsort()]


@dataclass(frozen=True)
class Batch:
    """What one data-parallel rank runs. Those that exchange tokens need the same `mixtures`."""

    seed: int
    denses: tuple[int, ...] = tuple(range(DEPTH))  # A layer may be named twice.
    mixtures: tuple[int, ...] = tuple(range(DEPTH))
    experts: tuple[int, ...] | None = None  # Those that its tokens go to. By default, all.
    checkpoints: bool | None = None  # As `use_reentrant`, or None for no checkpoints.
    has_ring: bool = False


class Model(nn.Module):
    def __init__(self, experts=4):
        super().__init__()
        self.stem, self.count = nn.Linear(WIDTH, WIDTH), experts
        self.layers = nn.ModuleList(
            nn.ModuleDict({"dense": Dense(), "mixture": Mixture(experts)}) for _ in range(DEPTH)
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, batch):
        def run(module, x, *arguments):
            if batch.checkpoints is None:
                return module(x, *arguments)
            return checkpoint(module, x, *arguments, use_reentrant=batch.checkpoints)

        dice = torch.Generator("cpu").manual_seed(batch.seed)
        x = torch.randn(TOKENS, WIDTH, generator=dice, device="cpu").to(torch.get_default_device())
        x, experts = self.stem(x), batch.experts or range(self.count)
        choices = torch.tensor([experts[(batch.seed + at) % len(experts)] for at in range(TOKENS)])
        for at, layer in enumerate(self.layers):
            for _ in range(batch.denses.count(at)):
                x = run(layer.dense, x)
            if at in batch.mixtures:
                x = run(layer.mixture, x, choices, batch.has_ring)
        return self.head(x).square().mean()


class Grid:
    """The ranks, with those of tensor parallelism innermost, and then those that split experts."""

    def __init__(self, expert_parallel, tensor_parallel):
        device, self.size = (
            torch.get_default_device().type,
            dist.get_world_size() // tensor_parallel,
        )
        self.mesh = init_device_mesh(
            device, (self.size, tensor_parallel), mesh_dim_names=("dp", "tp")
        )
        shape = self.size // expert_parallel, expert_parallel, tensor_parallel
        of_experts = init_device_mesh(device, shape, mesh_dim_names=("replicas", "tokens", "tp"))
        self.replicas, self.tokens = of_experts["replicas"], of_experts["tokens"]
        self.rank = self.mesh["dp"].get_local_rank()

    def spread(self, bare):
        """A copy that has only this rank's experts and shards."""
        model, tensor = copy.deepcopy(bare), self.mesh["tp"]
        for layer in model.layers:
            if self.tokens.size() > 1:
                layer.mixture.group = self.tokens.get_group()
            for key in list(layer.mixture.experts):
                if int(key) % self.tokens.size() != self.tokens.get_local_rank():
                    del layer.mixture.experts[key]
            if tensor.size() > 1:
                plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
                parallelize_module(layer.dense, tensor, plan)
                gain = distribute_tensor(layer.dense.gain.detach(), tensor, [Replicate()])
                layer.dense.gain = nn.Parameter(gain)
        return model

    def wrap(self, raw, **options):
        if self.tokens.size() > 1:
            groups = {layer.mixture.experts: self.replicas.get_group() for layer in raw.layers}
            options.setdefault("expert_groups", groups)
        if "device_mesh" not in options:
            options["process_group"] = self.mesh["dp"].get_group()
        return FlexDDP(raw, **{**TINY_BUCKETS, **options})

    def shard(self, raw, **options):
        for layer in raw.layers:
            experts = fully_shard(layer.mixture.experts, mesh=self.replicas, **options)
            experts.set_gradient_divide_factor(self.size)
            experts.set_force_sum_reduction_for_comms(True)
            for unit in layer.values():
                fully_shard(unit, mesh=self.mesh["dp"], **options)
        return fully_shard(raw, mesh=self.mesh["dp"], **options)

    def assert_gradients(self, raw, expected, tolerance=None):
        own, tensor = dict(expected), self.mesh["tp"]
        for name, parameter in raw.named_parameters():
            dimension = SPLIT_DIMENSIONS.get(name.partition(".dense.")[2])
            if name in own and dimension is not None and not isinstance(parameter, DTensor):
                own[name] = own[name].chunk(tensor.size(), dimension)[tensor.get_local_rank()]
        assert_gradients(raw, own, tolerance)


grid = functools.cache(Grid)


def bare_model(experts=4):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return Model(experts)


def expected_gradients(bare, batches_by_rank, divisor=None):
    """Those of one process that has every expert, and runs every rank's batches."""
    everyones = []
    for batches in batches_by_rank:
        replica = copy.deepcopy(bare)
        replica.zero_grad()
        for batch in batches:
            replica(batch).backward()
        everyones.append(gradients_of(replica))
    return mean_of(everyones, divisor)


class Subject:
    """A spread model, wrapped or sharded, beside a bare one."""

    def __init__(
        self, expert_parallel=2, tensor_parallel=1, bare=None, is_sharded=False, **options
    ):
        self.bare = bare or bare_model()
        self.grid = grid(expert_parallel, tensor_parallel)
        self.raw = self.grid.spread(self.bare)
        self.model = (self.grid.shard if is_sharded else self.grid.wrap)(self.raw, **options)

    def check_step(self, batch_of=Batch, tolerance=None):
        """`batch_of` takes a data-parallel rank. Returns the expected gradients."""
        self.raw.zero_grad()
        self.model(batch_of(self.grid.rank)).backward()
        expected = expected_gradients(self.bare, [[batch_of(at)] for at in range(self.grid.size)])
        self.grid.assert_gradients(self.raw, expected, tolerance)
        return expected
