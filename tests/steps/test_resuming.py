"""Checkpoints of FlexDDP with a layer that was never used, and the bits of a restarted job."""

import copy
import random
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

from flexreduce import FlexDDP, fully_shard
from sharded import oracle
from sharded.models import Stack
from support.cases import batch
from support.faults import our_warnings
from support.oracle import digest
from support.ranks import run_ranks


class Anchored(torch.optim.Optimizer):
    """Its state begins as a copy of the parameter, for which zeros would be wrong."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                anchor = self.state[parameter].setdefault("anchor", parameter.clone())
                parameter.sub_(group["lr"] * (parameter.grad + parameter - anchor))


class AnchoredAdam(torch.optim.Adam):
    """It inherits a first state that is not its own, and counts steps for each row."""

    def step(self, closure=None):
        Anchored.step(self)
        for parameter, state in self.state.items():
            assert "exp_avg" not in state
            state["step"] = state.get("step", torch.zeros(len(parameter))) + 1


class LoggingRprop(torch.optim.Rprop):
    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = [
    *(torch.optim.AdamW, torch.optim.NAdam, torch.optim.Rprop, torch.optim.ASGD),
    *(torch.optim.Adagrad, torch.optim.Adafactor, Anchored, AnchoredAdam, LoggingRprop),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
]


def take_step(model, optimizer, layers):
    torch.manual_seed(len(layers))  # All ranks have one batch, so a bare model can follow.
    oracle.backward(model(batch(), layers))
    optimizer.step()
    optimizer.zero_grad()


def test_a_layer_that_was_never_used_takes_its_first_step_after_resuming(tmp_path):
    def body(rank, world):
        torch.set_default_dtype(torch.float64)
        for at, make in enumerate(OPTIMIZERS):
            bare = Stack()
            models = [bare, FlexDDP(copy.deepcopy(bare)), FlexDDP(Stack())]
            reference, first, resumed = [(each, make(each.parameters())) for each in models]
            for run in (reference, first):
                take_step(*run, [0, 1])
            folder = tmp_path / str(at)
            dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
            state = dict(zip("mo", get_state_dict(*resumed), strict=True))
            dcp.load(state, checkpoint_id=folder)
            set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])

            elsewhere = copy.deepcopy(bare)  # No hook of ours sees its optimizer.
            plain = elsewhere, make(elsewhere.parameters())
            plain[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
            if make is LoggingRprop:  # Its placeholder is the true first state.
                assert state["o"]["state"]["layers.3.up.bias"]["step_size"].all()
            for run in (reference, resumed, plain):
                take_step(*run, [0, 1, 3])
            for each in (resumed[0].module, elsewhere):
                torch.testing.assert_close(each.state_dict(), bare.state_dict(), msg=str(make))

    run_ranks(body)


@oracle.in_ranks()
def test_zeros_are_removed_from_an_optimizer_that_loads_before_its_first_step(rank, world):
    torch.set_default_dtype(torch.float64)
    bare = Stack()
    model = FlexDDP(copy.deepcopy(bare))
    reference, first = [(each, Anchored(each.parameters())) for each in (bare, model)]
    for run in (reference, first):
        take_step(*run, [0, 1])
    by_name = get_state_dict(*first)[1]["state"]
    state = {at: by_name[name] for at, (name, _) in enumerate(bare.named_parameters())}
    resumed = model, Anchored(model.parameters())
    resumed[1].load_state_dict({**first[1].state_dict(), "state": state})
    for run in (reference, resumed):
        take_step(*run, [0, 1, 3])
    torch.testing.assert_close(model.module.state_dict(), bare.state_dict())


@oracle.in_ranks()
def test_a_warm_restart_keeps_its_moments_and_a_sparse_momentum_loads(rank, world):
    model = FlexDDP(nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2)))
    table, layer = model.module
    adam, sgd = torch.optim.Adam(layer.parameters()), torch.optim.SGD(table.parameters(), 0.1, 0.9)
    model(torch.tensor([1])).sum().backward()
    for optimizer in (adam, sgd):
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values():
            state.get("step", torch.ones(())).zero_()
        optimizer.load_state_dict(saved)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"])
    assert adam.state[layer.bias]["exp_avg"].all()


def test_a_momentum_that_is_really_zero_survives_loading():
    def body(rank, world):
        model = FlexDDP(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)
        model(torch.zeros(2)).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert not optimizer.state[model.module.weight]["momentum_buffer"].any()

    run_ranks(body)


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(60000, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, seed, communicates):
        dice = random.Random(seed)
        x = self.table(torch.tensor(dice.choices(range(20), k=30)))
        for layer in dice.choices(self.layers, k=5):
            x = (
                checkpoint(layer, x, use_reentrant=True) if dice.random() < 0.4 else layer(x)
            ).tanh()
            if communicates:
                x.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        return x.square().sum()


def with_hook(raw):
    model = FlexDDP(raw, bucket_cap_mb=0.0005)
    model.register_comm_hook(None, allreduce_hook)
    return model


def shard(raw):
    for unit in (*raw.layers, raw):
        fully_shard(unit, mesh=oracle.device_mesh(3))
    return raw


def first_elements(raw):
    """They include all rows of the table that are looked up."""
    for parameter in raw.parameters():
        grad = getattr(parameter.grad, "_local_tensor", parameter.grad)
        yield None if grad is None else grad.flatten()[:200]


def count_differing_steps(wrap, rank, communicates=False):
    """A layer is unfrozen just as the second job starts."""
    torch.manual_seed(0)
    bare = Changing()
    old = copy.deepcopy(bare)
    old.layers[1].requires_grad_(wrap is with_hook)
    models, differing = [wrap(old)], 0
    for step in range(10):
        if step == 6:
            old.requires_grad_(True)
            models.append(wrap(bare))
        for model in models:
            model.zero_grad()
            model(step // 4 + (0 if wrap is shard else 100 * rank), communicates).mul(
                1 + rank / 7
            ).backward()
        differing += step >= 6 and digest(first_elements(old)) != digest(first_elements(bare))
    return differing


def test_in_deterministic_mode_a_restart_gives_the_same_bits(transport):
    def body(rank, world):
        wrap = partial(FlexDDP, bucket_cap_mb=0.0005)
        with our_warnings():
            usually = count_differing_steps(wrap, rank)
            torch.use_deterministic_algorithms(True)
            assert count_differing_steps(wrap, rank) == 0
            assert count_differing_steps(wrap, rank, communicates=True) == 0
            assert count_differing_steps(with_hook, rank) == 0
        return usually

    usually = min(run_ranks(body, 3))
    assert usually > 0 or transport == "shared_memory", "these steps would not differ in any case"


@oracle.needs_support
@oracle.in_ranks(3)
def test_the_same_holds_for_a_sharded_model_whose_ranks_run_one_graph(rank, world):
    torch.use_deterministic_algorithms(True)
    assert count_differing_steps(shard, rank) == 0
