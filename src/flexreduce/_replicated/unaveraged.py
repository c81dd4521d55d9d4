"""Notices when a model is updated with gradients that no round has averaged.

They come from a backward outside the wrapper or under `no_sync`, or from `autograd.grad`. None is a
mistake in itself, so each is only remembered, until a round or a reduction by the user. Then:

1. A backward outside the wrapper warns once its gradients are applied, cleared or added to.
2. An optimizer's step with results of `autograd.grad` in `.grad` raises if a round was due.
3. Two updates after `autograd.grad`, with no round between them, warn.
4. An optimizer's step with gradients from `no_sync` warns.

The derivatives of an averaged `.grad` are local too, so asking for those warns.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce._build import load
from flexreduce.errors import SyncError

if TYPE_CHECKING:
    from flexreduce._C import Wrapper

_MOST_PARAMETERS = 32
# A reduction of fewer elements than this is taken for a metric, and not for the gradients.
_FEWEST_REDUCED_ELEMENTS = 64


class _Source(Enum):
    BACKWARD = auto()
    AUTOGRAD_GRAD = auto()
    NO_SYNC = auto()


def _gradient_state(parameter: torch.Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient._cdata, gradient._version)


class _Snapshot:
    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        self._version, self.gradient_state = parameter._version, _gradient_state(parameter)

    def is_parameter_updated(self) -> bool:
        return self.parameter._version != self._version

    def is_gradient_written(self) -> bool:
        return _gradient_state(self.parameter) not in (None, self.gradient_state)

    def is_gradient_cleared(self) -> bool:
        return self.gradient_state is not None and self.parameter.grad is None


@dataclass
class _LocalGradients:
    source: _Source
    was_round_due: bool
    snapshots: list[_Snapshot]
    rounds_opened: int
    elements_reduced_by_user: int


class UnaveragedWatch:
    def __init__(self, core: "Wrapper", name_of: Callable[[torch.Tensor], str]) -> None:
        self._core, self._name_of = core, name_of
        self._local: _LocalGradients | None = None
        self._from_no_sync: _LocalGradients | None = None
        self._rounds_at_no_sync_forward: int | None = None
        self._rounds_at_last_update: int | None = None
        self._has_warned = self._has_warned_of_second_derivatives = False

    def note_local_backward(self, sample: Sequence[torch.Tensor]) -> None:
        earlier = self._still_local()
        if earlier and earlier.source is _Source.BACKWARD:
            self._warn(earlier)
        elif not self._has_warned:
            self._local = self._snapshot(_Source.BACKWARD, sample)

    def note_no_sync_forward(self) -> None:
        _watch_optimizers()
        _WATCHES.add(self)
        self._rounds_at_no_sync_forward = self._core.rounds_opened

    def note_no_sync_backward(self, sample: Sequence[torch.Tensor]) -> None:
        # To bypass the wrapper under `no_sync` is how a user says that a step is to be local.
        if not self._has_warned and self._rounds_at_no_sync_forward == self._core.rounds_opened:
            self._from_no_sync = self._snapshot(_Source.NO_SYNC, sample)

    def note_autograd_grad(self, sample: Sequence[torch.Tensor]) -> None:
        self.check_for_update()
        self._warn_of_second_derivatives(sample[0])
        earlier = self._still_local()
        if earlier and earlier.source is _Source.BACKWARD:
            return
        local = self._local = self._snapshot(_Source.AUTOGRAD_GRAD, sample)
        if earlier:  # A parameter's first snapshot is the one from before `.grad` was written.
            snapshots = {id(each.parameter): each for each in local.snapshots + earlier.snapshots}
            local.snapshots = list(snapshots.values())[-_MOST_PARAMETERS:]
            local.was_round_due |= earlier.was_round_due

    def check_for_update(self) -> None:
        """Finds an update that is over, which no `torch.optim.Optimizer` has announced."""
        local = self._still_local()
        # An update through `.data` does not show, so a cleared gradient may have been applied.
        if local and any(
            each.is_parameter_updated()
            or (local.source is _Source.BACKWARD and each.is_gradient_cleared())
            for each in local.snapshots
        ):
            self._note_update(local)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._rounds_at_no_sync_forward = None
        if self._from_no_sync and self._has_been_reduced(self._from_no_sync):
            self._from_no_sync = None
        for local in filter(None, (self._still_local(), self._from_no_sync)):
            self._check_step(optimizer, local)

    def _check_step(self, optimizer: torch.optim.Optimizer, local: _LocalGradients) -> None:
        is_from_grad = local.source is _Source.AUTOGRAD_GRAD
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        applied = [
            each
            for each in local.snapshots
            if id(each.parameter) in stepped
            and (each.is_gradient_written() if is_from_grad else each.parameter.grad is not None)
        ]
        if not applied:
            return
        local.snapshots = applied
        # After a round, `.grad` may hold its mean, which the user has only clipped.
        has_had_no_round = self._core.rounds_opened == (self._rounds_at_last_update or 0)
        if local.source is _Source.NO_SYNC:
            self._from_no_sync = None
            self._warn(local)
        elif not has_had_no_round and all(each.gradient_state for each in applied):
            self._note_update(local)
        elif is_from_grad and local.was_round_due:
            name = self._name_of(applied[0].parameter)
            raise SyncError(
                f"{self._core.rank_name} is about to update {name!r} "
                "with a gradient from autograd.grad, which no backward has averaged. Nothing has "
                "been changed. Call model.sync_gradients() on every rank once .grad is written, or "
                "run these steps under no_sync() if they are meant to be local"
            )
        else:
            self._warn(local)

    def _snapshot(self, source: _Source, sample: Sequence[torch.Tensor]) -> _LocalGradients:
        _watch_optimizers()
        _WATCHES.add(self)
        core, snapshots = self._core, [_Snapshot(parameter) for parameter in sample]
        reduced = load().elements_reduced_by_user()
        return _LocalGradients(source, core.is_armed(), snapshots, core.rounds_opened, reduced)

    def _has_been_reduced(self, local: _LocalGradients) -> bool:
        reduced = load().elements_reduced_by_user() - local.elements_reduced_by_user
        elements = sum(each.parameter.numel() for each in local.snapshots)
        # Gradients that are reduced by hand may be compressed.
        enough = min(elements, max(_FEWEST_REDUCED_ELEMENTS, elements // 100))
        return bool(self._core.rounds_opened != local.rounds_opened or reduced >= enough)

    def _still_local(self) -> _LocalGradients | None:
        if self._local and self._has_been_reduced(self._local):
            self._local = None
        return self._local

    def _note_update(self, local: _LocalGradients) -> None:
        """One update after `autograd.grad` proves nothing: sharpness-aware training makes one."""
        self._local = None
        earlier, self._rounds_at_last_update = self._rounds_at_last_update, self._core.rounds_opened
        if local.source is _Source.BACKWARD or earlier == self._core.rounds_opened:
            self._warn(local)

    def _warn_of_second_derivatives(self, parameter: torch.Tensor) -> None:
        """An optimizer such as AdaHessian applies them inside its step, where nothing shows it."""
        gradient = parameter.grad
        if self._has_warned_of_second_derivatives or gradient is None or gradient.grad_fn is None:
            return
        self._has_warned_of_second_derivatives = True
        warnings.warn(
            f"flexreduce: {self._core.rank_name} called autograd.grad after a backward with "
            f"create_graph=True. The .grad of {self._name_of(parameter)!r} is the mean, but its "
            "derivatives are this rank's own. Average them with all_reduce before an optimizer "
            "uses them, or the replicas will drift.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _warn(self, local: _LocalGradients) -> None:
        self._local = None
        if self._has_warned:
            return
        self._has_warned = True
        name, rank = self._name_of(local.snapshots[0].parameter), self._core.rank_name
        if_meant = "use no_sync()"
        if local.source is _Source.AUTOGRAD_GRAD:
            cause = f"{rank} updated {name!r} after autograd.grad, with no backward in between"
            cure = "Call model.sync_gradients() on every rank once .grad is written"
        elif local.source is _Source.NO_SYNC:
            cause = f"{rank} is stepping {name!r}, whose last backward ran under no_sync()"
            cure = "Run a step's last backward outside no_sync(), or use flexreduce.accumulate()"
            if_meant = "as in local SGD, ignore this warning, which comes only once"
        else:
            cause = f"a backward on {rank} reached {name!r} outside the wrapper's forward"
            cure = (
                "Call model(x) and not model.module(x), or call model.sync_gradients() on every "
                "rank after each such backward"
            )
        warnings.warn(
            f"flexreduce: {cause}, so its gradients were not averaged, and the replicas drift if "
            f"they are applied. {cure}. If they are meant to be local, {if_meant}.",
            RuntimeWarning,
            stacklevel=2,
        )


_WATCHES: weakref.WeakSet[UnaveragedWatch] = weakref.WeakSet()


def _before_any_step(
    optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling():
        return None

    def check() -> None:
        for watch in _WATCHES:
            watch.before_step(optimizer)

    # A step that has a closure, as under Lightning, has yet to make its gradients.
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        check()
        return None
    # Other callables may have attributes that the optimizer reads, so only these are replaced.
    if not isinstance(closure, FunctionType | MethodType | functools.partial):
        return None

    @functools.wraps(closure)
    def checked_closure(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        check()
        return loss

    if len(args) > 1:
        return (args[0], checked_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": checked_closure}


@functools.cache
def _watch_optimizers() -> None:
    """It waits for the first local gradients, so that other programs pay nothing for it."""
    register_optimizer_step_pre_hook(_before_any_step)
