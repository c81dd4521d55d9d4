"""Notices when a model is updated with gradients that no round has averaged.

They come from a backward outside the wrapper or under `no_sync`, or from `autograd.grad`. None is a
mistake in itself, so they are only remembered, until a round or a reduction by the user. Then:

1. An optimizer's step with them warns. With results of `autograd.grad` it raises if a round is due.
2. A backward outside the wrapper also warns once its gradients are applied, cleared or added to.
3. Results of `autograd.grad` may never be applied, so where that is not certain, only a second
   update with no round since the first counts. Sharpness-aware training makes one in every step.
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
    "second derivatives": "{rank} called autograd.grad after a backward with create_graph=True. "
    "The .grad of {name!r} is the mean, but its derivatives are this rank's own. Average them with "
    "all_reduce before an optimizer uses them, or the replicas will drift.",
}


def _gradient_state(parameter: torch.Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient._cdata, gradient._version)


class _LocalGradients(NamedTuple):
    source: str  # "bypass", "no_sync" or "grad".
    was_round_due: bool
    rounds_opened: int
    elements_when_reduced: int  # The user's count of reduced elements, once these are among them.
    versions: dict[torch.Tensor, int]  # Of a sample of the parameters.
    other_gradients: dict[torch.Tensor, Any]  # The state of each `.grad` that did not have these.


class UnaveragedWatch:
    def __init__(self, core: "Wrapper", module: torch.nn.Module) -> None:
        self._core, self._module = core, module
        self._local: _LocalGradients | None = None
        self._rounds_at_no_sync_forward: int | None = None
        self._rounds_at_last_update: int | None = None
        self._warned: set[str] = set()

    def note_no_sync_forward(self) -> None:
        _watches().add(self)
        self._rounds_at_no_sync_forward = self._core.rounds_opened

    def note_local_gradients(self, source: str, sample: list[torch.Tensor]) -> None:
        self.check_for_update()
        earlier, rounds = self._local, self._core.rounds_opened
        if source == "grad":
            # An optimizer such as AdaHessian applies these inside its step, where nothing shows it.
            if sample[0].grad is not None and sample[0].grad.grad_fn:
                self._warn("second derivatives", sample[0])
            if earlier:  # It has the state from before any `.grad` was written.
                return
        elif source == "no_sync" and self._rounds_at_no_sync_forward != rounds:
            return  # To bypass the wrapper under `no_sync` is how a user says that a step is local.
        elif earlier and earlier.source == source == "bypass":
            self._warn(source, sample[0])
        _watches().add(self)
        elements = sum(each.numel() for each in sample)
        # Gradients that are reduced by hand may be compressed.
        enough = min(elements, max(_FEWEST_REDUCED_ELEMENTS, elements // 100))
        self._local = _LocalGradients(
            source,
            self._core.is_armed(),
            rounds,
            load().elements_reduced_by_user() + enough,
            {each: each._version for each in sample},
            {each: _gradient_state(each) for each in sample if source == "grad"},
        )

    def check_for_update(self) -> None:
        """Finds an update that is over, which no `torch.optim.Optimizer` has announced."""
        if not (local := self._still_local()) or local.source == "no_sync":
            return
        is_bypass = local.source == "bypass"
        # An update through `.data` does not show, so cleared gradients may have been applied.
        is_cleared = is_bypass and all(each.grad is None for each in local.versions)
        if is_cleared or any(each._version != was for each, was in local.versions.items()):
            self._local = None
            if is_bypass or self._is_second_update():
                self._warn(local.source, next(iter(local.versions)))

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._rounds_at_no_sync_forward = None
        if not (local := self._still_local()):
            return
        stepped = {each for group in optimizer.param_groups for each in group["params"]}
        others = local.other_gradients
        applied = [
            each
            for each in local.versions
            if each in stepped and _gradient_state(each) not in (None, others.get(each))
        ]
        if not applied:
            return
        # A `.grad` that was there before may be a round's mean, which the user has only clipped.
        if not all(map(others.get, applied)) or self._is_second_update():
            if local.source == "grad" and local.was_round_due:
                raise SyncError(
                    f"{self._core.rank_name} is about to update {self._name_of(applied[0])!r} with "
                    "a gradient from autograd.grad, which no backward has averaged. Nothing has "
                    "been changed. Call model.sync_gradients() on every rank once .grad is "
                    "written, or run these steps under no_sync() if they are meant to be local"
                )
            self._warn(local.source, applied[0])
        self._local = None

    def _still_local(self) -> _LocalGradients | None:
        if (local := self._local) and (
            self._core.rounds_opened != local.rounds_opened
            or load().elements_reduced_by_user() >= local.elements_when_reduced
        ):
            self._local = None
        return self._local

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
