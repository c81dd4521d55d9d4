"""Notices when a model is updated with gradients that no round has averaged.

They come from a backward outside the wrapper or under `no_sync`, or from `autograd.grad`. None is a
mistake in itself, so they are only remembered, until a round or a reduction by the user. Then:

1. An optimizer's step with them warns. With results of `autograd.grad` it raises if a round is due.
2. A backward outside the wrapper also warns once its gradients are applied, cleared or added to.
3. Results of `autograd.grad` may never be applied, so where that is not certain, only a second
   update with no round since the first counts. Sharpness-aware training makes one in every step.

A backward from a constant zero, with no forward, is assumed to be this model's. It warns if no
update follows.
"""

import functools
import warnings
import weakref
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce._build import load
from flexreduce.errors import SyncError

if TYPE_CHECKING:
    from flexreduce._C import Wrapper

_FEWEST_REDUCED_ELEMENTS = 64  # A smaller reduction is taken for a metric.
_MOST_REMEMBERED = 32
_DRIFT = "so its gradients were not averaged, and the replicas drift if they are applied"
_WARNINGS = {
    "bypass": "a backward on {rank} reached {name!r} outside the wrapper's forward, {drift}. Call "
    "model(x) and not model.module(x), or call model.sync_gradients() on every rank after each "
    "such backward. If they are meant to be local, use no_sync().",
    "no_sync": "{rank} is stepping {name!r}, whose last backward ran under no_sync(), {drift}. Run "
    "a step's last backward outside no_sync(), or use flexreduce.accumulate(). If they are meant "
    "to be local, as in local SGD, ignore this warning, which comes only once.",
    "grad": "{rank} updated {name!r} after autograd.grad, with no backward in between, {drift}. "
    "Call model.sync_gradients() on every rank once .grad is written. If they are meant to be "
    "local, use no_sync().",
    "zero": "{rank} called backward() on a constant zero, with no forward. FlexDDP counted that as "
    "this model's backward, but no update of {name!r} has followed. If the loss was another "
    "module's, this rank is one all-reduce ahead, and gradients are wrong: skip backward() when "
    "that loss is empty. If it was this model's loss, ignore this warning, which comes only once.",
    "second derivatives": "{rank} called autograd.grad after a backward with create_graph=True. "
    "The .grad of {name!r} is the mean, but its derivatives are this rank's own. Average them with "
    "all_reduce before an optimizer uses them, or the replicas will drift.",
}


def _gradient_state(parameter: torch.Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient._cdata, gradient._version)


class _LocalGradient(NamedTuple):
    """How things stood when this rank made a gradient of its own for a parameter."""

    parameter: torch.Tensor
    source: str  # "bypass", "no_sync" or "grad".
    version: int
    gradient_state: tuple[int, int] | None
    was_round_due: bool
    rounds_opened: int
    elements_when_reduced: int  # The user's count of reduced elements, once this is among them.

    def is_in_grad(self) -> bool:
        before = self.gradient_state if self.source == "grad" else None
        return _gradient_state(self.parameter) not in (None, before)

    def may_have_been_applied(self) -> bool:
        # An update through `.data` does not show, so a cleared gradient counts too.
        is_cleared = self.source == "bypass" and self.gradient_state and self.parameter.grad is None
        return bool(is_cleared) or self.parameter._version != self.version


class UnaveragedWatch:
    def __init__(self, core: "Wrapper", module: torch.nn.Module) -> None:
        self._core, self._module = core, module
        self._local: list[_LocalGradient] = []
        self._rounds_at_no_sync_forward: int | None = None
        self._rounds_at_last_update: int | None = None
        self._versions_at_zero: dict[torch.Tensor, int] = {}  # Until an update or a forward.
        self._warned: set[str] = set()

    def before_forward(self) -> None:
        self.check_for_update()
        versions, self._versions_at_zero = self._versions_at_zero, {}
        if versions and all(each._version == was for each, was in versions.items()):
            self._warn("zero", next(iter(versions)))

    def note_no_sync_forward(self) -> None:
        _watches().add(self)
        self._rounds_at_no_sync_forward = self._core.rounds_opened

    def note_local_gradients(self, source: str, sample: list[torch.Tensor]) -> None:
        if source == "zero":
            self._versions_at_zero = {each: each._version for each in sample}
            return _watches().add(self)
        rounds, is_due = self._core.rounds_opened, self._core.is_armed()
        # To bypass the wrapper under `no_sync` is how a user says that a step is local.
        if source == "no_sync" and self._rounds_at_no_sync_forward != rounds:
            return
        if source == "grad":
            self.check_for_update()
            # An optimizer such as AdaHessian applies these inside its step, where nothing shows it.
            if sample[0].grad is not None and sample[0].grad.grad_fn:
                self._warn("second derivatives", sample[0])
            if self._still_local("bypass"):
                return
        elif source == "bypass":
            if self._still_local("bypass"):
                self._warn(source, sample[0])
            self._local = self._still_local("no_sync")  # It explains what is written to `.grad`.
        elements = sum(each.numel() for each in sample)
        # Gradients that are reduced by hand may be compressed.
        enough = min(elements, max(_FEWEST_REDUCED_ELEMENTS, elements // 100))
        reduced = load().elements_reduced_by_user() + enough
        known = {each.parameter for each in self._still_local(source)}
        self._local = self._local[-_MOST_REMEMBERED:] + [
            _LocalGradient(p, source, p._version, _gradient_state(p), is_due, rounds, reduced)
            for p in sample
            if p not in known
        ]
        _watches().add(self)

    def check_for_update(self) -> None:
        """Finds an update that is over, which no `torch.optim.Optimizer` has announced."""
        for local in self._still_local("bypass", "grad"):
            if local.may_have_been_applied():
                self._local = self._still_local("no_sync")
                if local.source == "bypass" or self._is_second_update():
                    self._warn(local.source, local.parameter)
                return

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._rounds_at_no_sync_forward = None
        remembered = self._still_local("grad", "bypass", "no_sync")
        if not remembered and not self._versions_at_zero:
            return
        stepped = {each for group in optimizer.param_groups for each in group["params"]}
        if not stepped.isdisjoint(self._versions_at_zero):  # A fused step changes no version.
            self._versions_at_zero = {}
        applied = [each for each in remembered if each.parameter in stepped and each.is_in_grad()]
        written = [each for each in applied if each.source == "grad"]
        # A `.grad` that was there before may be a round's mean, which the user has only clipped.
        if (
            written
            and all(each.gradient_state for each in written)
            and not self._is_second_update()
        ):
            applied = [each for each in applied if each.source != "grad"]
        elif any(each.was_round_due for each in written):
            name = self._name_of(written[0].parameter)
            raise SyncError(
                f"{self._core.rank_name} is about to update {name!r} with a gradient from "
                "autograd.grad, which no backward has averaged. Nothing has been changed. Call "
                "model.sync_gradients() on every rank once .grad is written, or run these steps "
                "under no_sync() if they are meant to be local"
            )
        if applied or written:
            self._local = []
        if applied:
            self._warn(applied[0].source, applied[0].parameter)

    def _still_local(self, *sources: str) -> list[_LocalGradient]:
        if self._local:
            rounds, reduced = self._core.rounds_opened, load().elements_reduced_by_user()
            self._local = [
                each
                for each in self._local
                if each.rounds_opened == rounds and reduced < each.elements_when_reduced
            ]
        return [each for each in self._local if each.source in sources]

    def _is_second_update(self) -> bool:
        """Notes an update, and returns whether there has been another since the last round."""
        earlier, self._rounds_at_last_update = self._rounds_at_last_update, self._core.rounds_opened
        return earlier == self._rounds_at_last_update

    def _name_of(self, parameter: torch.Tensor) -> str:
        names = (name for name, each in self._module.named_parameters() if each is parameter)
        return next(names, "a removed parameter")

    def _warn(self, cause: str, parameter: torch.Tensor) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            name, rank = self._name_of(parameter), self._core.rank_name
            text = _WARNINGS[cause].format(rank=rank, name=name, drift=_DRIFT)
            warnings.warn(f"flexreduce: {text}", RuntimeWarning, stacklevel=2)


def _before_any_step(
    optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # Other callables may have attributes that the optimizer reads, so only these are replaced.
    if not isinstance(closure, FunctionType | MethodType | functools.partial):
        if not callable(closure):
            _check_step(optimizer)
        return None

    # A step that has a closure, as under Lightning, has yet to make its gradients.
    @functools.wraps(closure)
    def checked_closure(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        _check_step(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], checked_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": checked_closure}


def _check_step(optimizer: torch.optim.Optimizer) -> None:
    for watch in _watches():
        watch.check_step(optimizer)


@functools.cache
def _watches() -> weakref.WeakSet[UnaveragedWatch]:
    """The hook waits for the first local gradients, so that other programs pay nothing for it."""
    register_optimizer_step_pre_hook(_before_any_step)
    return weakref.WeakSet()
