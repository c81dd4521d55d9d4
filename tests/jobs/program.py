"""One rank's part in a step of a drawn job. The same code runs on wrappers and on bare modules."""

from contextlib import ExitStack, suppress
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.func import functional_call

from flexreduce import FlexDDP
from jobs.draw import DEPTH
from support import cases

WORDS = 100


class Stack(nn.Module):
    def __init__(self, has_buffers, has_cache):
        super().__init__()
        self.norm = nn.BatchNorm1d(cases.WIDTH, affine=False) if has_buffers else nn.Identity()
        self.layers = nn.ModuleList(cases.block() for _ in range(DEPTH))
        self.probe = cases.block()
        self.table = nn.Embedding(WORDS, cases.WIDTH, padding_idx=0)
        self.has_cache = has_buffers and has_cache

    def forward(self, x, stages):
        if self.has_cache and len(stages) > 3:
            self.register_buffer("cache", x.new_zeros(len(stages)), persistent=False)
        x = self.norm(x)
        for stage in stages:
            x = stage(self, x)
        return x * 2


def _with_hook(x, hook):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(hook)
    return x


class _EditGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, edit):
        ctx.edit = edit
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.edit(grad), None


def _fail(_):
    raise torch.OutOfMemoryError("scripted")


class Program:
    def __init__(self, job, models, step, rank):
        self.models, self.step, self.work = models, step, step.work[rank]
        self.rank, self.world, self.flushes = rank, job.world, job.flushes
        self.is_wrapped = isinstance(models[0], FlexDDP)
        self.dice = torch.Generator(torch.get_default_device()).manual_seed(step.seed + rank)
        self.collectives = 0

    def scale_by_all(self, grad):
        """Each has a size of its own, so that one which met the wrong partner would show."""
        self.collectives += 1
        total = grad.new_full((self.collectives,), self.rank + 1.0)
        if self.is_wrapped:
            dist.all_reduce(total)
        else:
            total.fill_(sum(range(1, self.world + 1)))
        return grad * total.mean() / self.world

    def run_stage(self, stage, stack, x):
        if stage == "collective in hook":
            return _with_hook(x, self.scale_by_all)
        if stage == "collective in function":
            return _EditGradient.apply(x, self.scale_by_all)
        if stage == "failure":
            return _with_hook(x, _fail)
        if stage == "inner backward":
            return _with_hook(x, torch.enable_grad()(lambda g: stack.layers[0](g).sum().backward()))
        layer, runner = stage
        # A checkpoint would warn that it has nothing to do.
        runner = runner if x.requires_grad and torch.is_grad_enabled() else "direct"
        return x + getattr(cases, runner)(stack.layers[layer], x)

    def around_stages(self, stages):
        """Adds this rank's use of the table."""
        use, words = self.work.table, torch.randint(WORDS, (4,), generator=self.dice)
        if use is None:
            return stages

        def look_up(stack, x):
            return x + (
                stack.table(torch.arange(WORDS, device=x.device)).mean(0)
                if use == "every row"
                else stack.table(words)
            )

        def use_whole(stack, x):
            weight = stack.table.weight
            if use == "cast":
                return x + nn.functional.linear(x.float(), weight.float())[:, :1]
            return x + (weight.square().mean() if use == "penalty" else (x @ weight.T)[:, :1])

        return [look_up, *stages, *([use_whole] if use in ("tied", "cast", "penalty") else [])]

    def loss(self, has_actions=True):
        x = torch.randn(4, cases.WIDTH, generator=self.dice).requires_grad_()
        for each in self.work.passes:
            stages = [s for s in each.stages if has_actions or not isinstance(s, str)]
            stages = self.around_stages([partial(self.run_stage, s) for s in stages])
            model = partial(self.models[each.wrapper], stages=stages)
            x = cases.reentrant(model, x) if each.is_checkpointed and has_actions else model(x)
        if self.work.swaps and has_actions:
            x = x + self.swapped_forward(self.models[self.work.passes[0].wrapper], x)
        return x.tanh().square().sum()

    def swapped_forward(self, model, x):
        halves = {name: nn.Parameter(p / 2, False) for name, p in model.named_parameters()}
        return functional_call(model, halves, (x, [partial(self.run_stage, (0, "direct"))]))

    def attack(self):
        trainable = [p for model in self.models for p in model.parameters() if p.requires_grad]
        for parameter in trainable:
            parameter.requires_grad_(False)
        x = torch.randn(4, cases.WIDTH, generator=self.dice).requires_grad_()
        for wrapper in self.step.wrappers:
            x = self.models[wrapper](x, [partial(self.run_stage, (1, "direct"))])
        x.sum().backward()
        for parameter in trainable:
            parameter.requires_grad_(True)

    def sync_by_hand(self, wrappers):
        for wrapper in wrappers if self.is_wrapped else ():
            if self.flushes:
                self.models[wrapper].reducer.prepare_for_backward([])
                self.models[wrapper].reducer._delay_all_reduce()
            else:
                self.models[wrapper].sync_gradients()

    def train_probes(self):
        x = torch.randn(4, cases.WIDTH, generator=self.dice)
        stacks = [getattr(model, "module", model) for model in self.models]
        sum(stacks[wrapper].probe(x).square().sum() for wrapper in self.step.wrappers).backward()

    def backward(self, loss):
        if self.work.skips == "failed backward":
            with suppress(torch.OutOfMemoryError):
                _with_hook(loss, _fail).backward()
        elif self.work.skips is None and self.work.from_hook:
            other = loss.detach().requires_grad_() * 1
            other.grad_fn.register_hook(lambda *_: loss.backward(retain_graph=True))
            other.backward()
        elif self.work.skips is None:
            loss.backward(retain_graph=True)
        self.sync_by_hand(self.work.by_hand)

    def run(self):
        """Yields whenever the gradients of the step's wrappers are to be the mean.

        The value says whose gradients are new: those of "all" parameters, or of the "probes".
        """
        for _ in range(self.work.attacks):
            self.attack()
        for _ in range(self.work.local_steps):
            with ExitStack() as stack:
                for model in self.models if self.is_wrapped else ():
                    stack.enter_context(model.no_sync())
                self.loss(has_actions=False).backward()
        forwards = 2 if self.step.backwards == "two forwards first" else 1
        losses = [None if self.work.skips == "forward" else self.loss() for _ in range(forwards)]
        if self.work.extra_forward:
            with torch.no_grad():
                self.loss(has_actions=False)
        for loss in losses * (2 if self.step.backwards == "repeated" else 1):
            self.backward(loss)
            yield "all"
        if self.work.auxiliary == "probes":
            self.train_probes()
        elif self.work.auxiliary == "by hand":
            self.sync_by_hand(self.step.wrappers)
        if self.work.auxiliary:
            yield "probes"
