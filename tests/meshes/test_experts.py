"""`expert_groups`, on four ranks. Ranks 0 and 2 hold the even experts, and 1 and 3 the odd ones."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP, RankLostError, SyncError, patch
from meshes.model import Batch, Subject, bare_model, expected_gradients, grid
from sharded.oracle import in_ranks
from support.faults import our_warnings
from support.oracle import assert_gradients, digest, gradients_of, mean_of, set_gradients
from support.ranks import run_ranks


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def bytes_of(modules):
    return sum(parameter.nbytes for module in modules for parameter in module.parameters())


@in_ranks(4)
def test_experts_and_their_buffers_start_from_their_own_groups_first_rank(rank, world):
    raw = grid(2, 1).spread(bare_model(experts=3))
    experts = raw.layers[0].mixture.experts
    experts.register_buffer(f"load_{rank % 2}", torch.zeros(1 + rank % 2))
    raw.register_buffer("steps", torch.zeros(()))

    def set_to_rank(tensors):
        for tensor in tensors:
            tensor.detach().fill_(rank)

    def assert_copied(named):
        for name, tensor in named:
            assert (tensor == (rank % 2 if ".experts." in name else 0)).all(), name

    set_to_rank(raw.state_dict().values())
    with our_warnings() as warned:
        model = grid(2, 1).wrap(raw)
        assert_copied(raw.state_dict().items())
        model(Batch(rank)).backward()
        set_to_rank(raw.buffers())
        model(Batch(rank)).backward()
    assert_copied(raw.named_buffers())
    assert not warned
    model.check_replicas()
    if rank == 3:
        experts["1"][0].bias.data.add_(1)
    with pytest.raises(SyncError, match=r"'layers.0.mixture.experts.1.0.bias' .* group \[1, 3\]"):
        model.check_replicas()


@in_ranks(4)
def test_only_the_bytes_of_busy_experts_are_sent(rank, world):
    subject = Subject(bucket_cap_mb=0.0002)
    experts = [layer.mixture.experts for layer in subject.raw.layers]
    # The first expert of the even ranks, and the second of the odd ones, get no tokens.
    idle = bytes_of(each["3" if rank % 2 else "0"] for each in experts)
    for step in range(8):
        subject.check_step(partial(Batch, experts=(1, 2)))
        last = subject.model.stats().last
        assert (last.bytes_skipped, last.bytes_repaired) == (idle, 0), step
    assert last.bytes_sent == bytes_of([subject.raw]) - idle
    assert last.host_messages == 1 and last.buckets_launched_early > last.buckets_launched / 2
    rows = {row.module: row.used_anywhere for row in subject.model.report_rows()}
    assert rows[f"layers.0.mixture.experts.{rank % 2}.0"] == rank % 2
    assert len(subject.model.diagnose().ranks) == world

    subject.check_step()  # The standing plan lacks the experts that now wake up.
    assert subject.model.stats().last.bytes_repaired == idle

    alone = Subject(expert_parallel=4)
    alone.check_step()
    own = bytes_of(layer.mixture.experts for layer in alone.raw.layers)
    assert alone.model.stats().last.bytes_sent == bytes_of([alone.raw]) - own


@in_ranks(4)
def test_a_mean_that_is_still_there_comes_through_later_rounds_whole(rank, world):
    for expert_parallel in (2, 4):
        subject = Subject(expert_parallel)
        model, ranks = subject.model, range(world)
        model(Batch(rank)).backward()
        model.sync_gradients()
        model(Batch(rank, mixtures=())).backward()
        with model.no_sync():
            model(Batch(rank + 4, experts=(0, 1))).backward()
        loss = model(Batch(rank + 8))
        (loss / 2).backward(retain_graph=True)
        (loss / 2).backward()
        everyones = [
            [Batch(at), Batch(at, mixtures=()), Batch(at + 4, experts=(0, 1)), Batch(at + 8)]
            for at in ranks
        ]
        subject.grid.assert_gradients(subject.raw, expected_gradients(subject.bare, everyones))


@in_ranks(4)
def test_patch_gives_each_model_its_own_experts(rank, world):
    layout, bare = grid(2, 1), bare_model()
    raw = layout.spread(bare)
    with patch(expert_groups={layer.mixture.experts: layout.replicas for layer in raw.layers}):
        model, _teacher = map(nn.parallel.DistributedDataParallel, (raw, nn.Linear(1, 1)))
    model(Batch(rank)).backward()
    layout.assert_gradients(raw, expected_gradients(bare, [[Batch(at)] for at in range(world)]))


class Heads(nn.Module):
    """It does not communicate. Each rank has some of its heads, and runs each twice."""

    def __init__(self, names="abcde"):
        super().__init__()
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        self.trunk = nn.Linear(4, 4)
        heads = {name: nn.Linear(4, 4) for name in "abcde"}
        self.heads = nn.ModuleDict({name: heads[name] for name in names})

    def forward(self, seed, names):
        x = self.trunk(torch.randn(2, 4, generator=torch.Generator().manual_seed(seed)))
        for name in 2 * names:
            x = checkpoint(self.heads[name], x, use_reentrant=True).tanh()
        return x.sum()


@in_ranks(4)
def test_groups_may_cross_and_a_rank_may_have_no_experts(rank, world):
    holders = {"a": [0, 1], "b": [1, 2], "c": [2], "d": [0, 1, 2]}
    groups = {name: dist.new_group(ranks) for name, ranks in holders.items()}
    names = ["".join(name for name in holders if at in holders[name]) for at in range(world)]
    raw = Heads(names[rank])
    if "a" in raw.heads:
        raw.heads["a"].requires_grad_(False)
    by_parameter = {p: groups[name] for name, head in raw.heads.items() for p in head.parameters()}
    model = FlexDDP(raw, expert_groups=by_parameter, bucket_cap_mb=0.0001)
    for step in range(8):
        replicas = [Heads() for _ in range(world)]
        used = [own[: 1 + (step + at) % 3] for at, own in enumerate(names)]
        for module in (raw, *replicas):
            module.zero_grad()
            if "a" in module.heads:
                module.heads["a"].requires_grad_(step >= 4)
        for at, replica in enumerate(replicas):
            replica(step + at, used[at]).backward()
        with our_warnings():
            model(step + rank, used[rank]).backward()
        assert_gradients(raw, mean_of([gradients_of(each) for each in replicas]))
    model.check_replicas()
    assert len(set(from_all_ranks(model.clip_grad_norm_(1).item()))) == 1


@in_ranks(4)
def test_clipping_counts_each_expert_and_shard_once(rank, world):
    for sizes in [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2)]:
        subject = Subject(*sizes)
        set_gradients(subject.bare, subject.check_step(partial(Batch, experts=(0, 1, 3))))
        wanted = nn.utils.clip_grad_norm_(subject.bare.parameters(), 0.01)
        norm = subject.model.clip_grad_norm_(0.01, error_if_nonfinite=True)
        assert torch.allclose(norm, wanted, rtol=1e-12) and norm.dtype == wanted.dtype
        assert len(set(from_all_ranks(norm.item()))) == 1
        subject.grid.assert_gradients(subject.raw, gradients_of(subject.bare))
    if rank % 2:
        subject.raw.layers[0].dense.up.weight.grad.to_local().fill_(math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        subject.model.clip_grad_norm_(1, error_if_nonfinite=True)


@in_ranks(4)
def test_experts_may_be_one_dtensor_that_is_sharded_over_the_wrappers_ranks(rank, world):
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))
            stack = distribute_tensor(torch.arange(4.0), grid(2, 1).tokens, [Shard(0)])
            self.stack = nn.Parameter(stack)

        def forward(self):
            return (1 + rank) * (self.stack.to_local().square().sum() / 2 + self.scale)

    with pytest.raises(SyncError, match=r"'stack' .*shard 0 of 2.*shard 1 of 2.*expert_groups"):
        FlexDDP(Stacked())
    raw = Stacked()
    model = FlexDDP(raw, expert_groups={raw.stack: grid(2, 1).replicas})
    model().backward()
    wanted = torch.tensor([0, 1 * (1 + 3), 2 * (2 + 4), 3 * (2 + 4)]) / world
    assert torch.equal(raw.stack.grad.full_tensor(), wanted)
    assert torch.allclose(model.clip_grad_norm_(1), (wanted.square().sum() + 2.5**2).sqrt())


@in_ranks(4)
def test_an_overflow_in_one_expert_skips_the_step_on_all_ranks(rank, world):
    subject, scaler = Subject(), ShardedGradScaler("cpu")
    optimizer = torch.optim.SGD(subject.raw.parameters(), lr=1)
    before = digest(subject.raw.parameters())
    if rank == 1:
        subject.raw.layers[0].mixture.experts["1"][0].bias.register_hook(lambda g: g * math.inf)
    scaler.scale(subject.model(Batch(rank))).backward()
    scaler.step(optimizer)
    assert digest(subject.raw.parameters()) == before


@in_ranks(4)
def test_wrong_groups_are_an_error_on_every_rank(rank, world):
    layout, half = grid(2, 1), dist.new_group([0, 1])
    right, first = layout.replicas.get_group(), r"'layers.0.mixture.experts.\d.0.weight'"

    def check(pattern, group_of_rank_3=right, group=right, edit=None, **options):
        raw = layout.spread(bare_model())
        experts, before = raw.layers[0].mixture.experts, digest(raw.parameters())
        groups = {layer.mixture.experts: group for layer in raw.layers}
        if rank == 3:
            groups = dict.fromkeys(groups, group_of_rank_3) if group_of_rank_3 else None
            groups = edit(experts, groups) if edit else groups
        with pytest.raises(SyncError, match=pattern):
            FlexDDP(raw, expert_groups=groups, **options)
        assert edit or digest(raw.parameters()) == before

    def resize(experts, groups):
        experts["1"][0] = nn.Linear(4, 9)
        return groups

    tokens = layout.tokens.get_group()
    check(rf"rank 1 gives {first} the group \[1, 3\], but on rank 3 nothing", dist.group.WORLD)
    check(rf"rank 1 gives {first} the group \[1, 3\], but on rank 3 nothing", None)
    check(rf"rank 3 gives {first} the value -100", half)
    check(rf"rank 0 has {first}.* where rank 1 has {first}.* tokens travel", tokens, tokens)
    check(rf"{first} \(torch.float64 \[4, 4\].* rank 3 has {first} \(.*\[9, 4\]", edit=resize)
    check("rank 3 has a key of type Linear", edit=lambda *_: {nn.Linear(1, 1): right})
    check("two groups", edit=lambda experts, groups: groups | {experts["1"]: tokens})
    if rank < 2:
        check(rf"{first} the group \[0, 2\], but rank 2 is not in", process_group=half)
    Subject().check_step()


@in_ranks(4)
def test_what_cannot_apply_to_experts_is_refused_by_name(rank, world):
    subject = Subject()
    model, experts = subject.model, subject.raw.layers[0].mixture.experts
    named = r"rank \d .*'layers.0.mixture.experts.\d.0.weight'"
    for call in (partial(model.register_comm_hook, None, allreduce_hook), model.join):
        with pytest.raises(ValueError, match=named):
            call()
    with pytest.raises(ValueError, match=named):
        copy.deepcopy(model)

    experts.extra = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"'layers.0.mixture.experts.extra' .* wrap the model"):
        model(Batch(rank))
    del experts.extra
    subject.check_step()

    bias = experts[str(rank % 2)][0].bias
    if rank == 1:
        bias.grad = bias.grad.to_sparse()
    with pytest.raises(SyncError, match=r"experts.1.0.bias' on rank 1 is sparse"):
        model.sync_gradients()
    subject.check_step()

    subject.raw.zero_grad()
    if rank == 2:
        bias.data = bias.data.float()
    with pytest.raises(SyncError, match=r"experts.0.0.bias' was resized, cast or moved on rank 2"):
        model.sync_gradients()


@in_ranks()
def test_a_marked_expert_with_no_group_is_named(rank, world):
    alone, _ = dist.new_subgroups(group_size=1)
    raw = Heads("ab")
    for parameter in raw.heads.parameters():
        parameter.allreduce = False
    with our_warnings() as warned:
        FlexDDP(raw, expert_groups={raw.heads["a"]: alone})
    (text,) = warned
    assert "'heads.b.weight', 'heads.b.bias' are marked" in text and "heads.a" not in text


@pytest.mark.slow
@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_failure_before_an_all_to_all_ends_the_job_promptly(steps_before):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError("scripted")

    def body(rank, world):
        subject = Subject()
        for _ in range(steps_before):
            subject.check_step()
        if rank == 1:
            subject.raw.layers[2].dense.gain.register_hook(run_out_of_memory)
            with pytest.raises(torch.OutOfMemoryError):
                subject.model(Batch(rank)).backward()
            return
        with pytest.raises(RankLostError, match="raised on rank 1 before one of the model's own"):
            subject.model(Batch(rank)).backward()

    run_ranks(body, 4, timeout=1800, deadline=40)


@in_ranks(4)
def test_ranks_that_exchange_tokens_and_fail_together_can_go_on(rank, world):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError("scripted")

    subject = Subject()
    for _ in range(3):
        subject.check_step()
    with (
        subject.raw.layers[2].dense.gain.register_hook(
            run_out_of_memory if rank < 2 else torch.clone
        ),
        pytest.raises(torch.OutOfMemoryError if rank < 2 else SyncError),
    ):
        subject.model(Batch(rank)).backward()
    subject.check_step()
