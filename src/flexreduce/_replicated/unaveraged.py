"""Notices when a model is updated with gradients that no round has averaged.

Such gradients come from a backward outside the wrapper, or from `autograd.grad`. Neither is a
mistake in itself, since a round may follow, or the user may reduce them by hand. So each leaves a
*suspicion*, which the next round ends. Only an update of the parameters before then is reported.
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
    LAYERS = auto()  # A backward outside the wrapper, through layers that had a batch as input.
    WEIGHTS = auto()  # One that may be a penalty on the weights, which is equal on all ranks.
    AUTOGRAD_GRAD = auto()


class _Asked(Enum):
    """How the user had asked for a round, when the gradients were made."""

    NOT = auto()
    BY_FORWARD = auto()
    BY_HAND = auto()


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
class _Suspicion:
    source: _Source
    asked: _Asked
    snapshots: list[_Snapshot]
    rounds_opened: int
    elements_reduced_by_user: int
    norms: Sequence[torch.Tensor] = ()


class UnaveragedWatch:
    def __init__(self, core: "Wrapper", name_of: Callable[[torch.Tensor], str]) -> None:
        self._core, self._name_of = core, name_of
        self._suspicion: _Suspicion | None = None
        self._arming = _Asked.BY_FORWARD
        self._updates = 0  # Those that a suspicion has led to, and that were not reported.
        self._rounds_at_last_update: int | None = None
        self._compared: _Suspicion | None = None  # The next round carries its digest.
        # Sharpness-aware training moves the weights too, but then a round follows.
        self._moved_weights: _Suspicion | None = None
        self._has_warned = False

    def note_local_backward(self, sample: Sequence[torch.Tensor], has_layer_on_data: bool) -> None:
        earlier = self._current()
        if earlier and earlier.source is _Source.LAYERS:
            if has_layer_on_data:  # A round can excuse only the backward that it follows.
                self._warn(earlier)
            return
        if self._has_warned:
            return
        suspicion = self._suspect(_Source.LAYERS if has_layer_on_data else _Source.WEIGHTS, sample)
        # An update without an optimizer is found only when the gradients are gone.
        if suspicion.source is _Source.WEIGHTS and self._updates > 0:
            suspicion.norms = self._norms(suspicion)

    def note_autograd_grad(self, sample: Sequence[torch.Tensor]) -> None:
        self.check_for_update()
        moved, self._moved_weights = self._moved_weights, None
        if moved and moved.rounds_opened == self._core.rounds_opened:
            raise self._error(moved, "has updated", "The replicas now differ")
        self._warn_of_second_derivatives(sample[0])
        earlier = self._current()
        if earlier and earlier.source is not _Source.AUTOGRAD_GRAD:
            return
        suspicion = self._suspect(_Source.AUTOGRAD_GRAD, sample)
        if earlier:  # A parameter's first snapshot is the one from before `.grad` was written.
            snapshots = {id(each.parameter): each for each in suspicion.snapshots}
            snapshots |= {id(each.parameter): each for each in earlier.snapshots}
            suspicion.snapshots = list(snapshots.values())[-_MOST_PARAMETERS:]

    def before_forward(self) -> None:
        self._arming = _Asked.BY_FORWARD
        if self._suspicion:
            self.check_for_update()

    def note_armed_by_hand(self) -> None:
        self._arming = _Asked.BY_HAND

    def check_for_update(self) -> None:
        """Finds an update that is over, which no `torch.optim.Optimizer` has announced."""
        suspicion = self._current()
        if suspicion is None:
            return
        snapshots = suspicion.snapshots
        is_updated = any(each.is_parameter_updated() for each in snapshots)
        if suspicion.source is not _Source.AUTOGRAD_GRAD:
            # An update through `.data` does not show, so a cleared gradient may have been applied.
            if is_updated or any(each.is_gradient_cleared() for each in snapshots):
                self._note_update(suspicion)
        elif is_updated:
            self._suspicion = None
            if suspicion.asked is _Asked.BY_HAND and self._is_surely_unaveraged(suspicion):
                if any(each.is_gradient_written() for each in snapshots):
                    raise self._error(suspicion, "has updated", "The replicas now differ")
                self._moved_weights = suspicion
            self._note_update(suspicion)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        suspicion = self._current()
        if suspicion is None:
            return
        is_written = suspicion.source is _Source.AUTOGRAD_GRAD
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        applied = [
            each
            for each in suspicion.snapshots
            if id(each.parameter) in stepped
            and (each.is_gradient_written() if is_written else each.parameter.grad is not None)
        ]
        if not applied:
            return
        suspicion.snapshots = applied
        if is_written and self._is_surely_unaveraged(suspicion):
            if suspicion.asked is not _Asked.NOT:
                raise self._error(suspicion, "is about to update", "Nothing has been changed")
            self._warn(suspicion)
            return
        if suspicion.source is not _Source.LAYERS:
            suspicion.norms = self._norms(suspicion)
        self._note_update(suspicion)

    def compare_digests(self, digests: Sequence[str]) -> None:
        suspicion, self._compared = self._compared, None
        if suspicion is None:
            return
        # One rank alone may call autograd.grad, for a log, and then clip the averaged gradients.
        ignored = {"none"} if suspicion.source is _Source.AUTOGRAD_GRAD else set()
        if len(set(digests) - ignored) > 1:
            self._warn(suspicion)

    def _suspect(self, source: _Source, sample: Sequence[torch.Tensor]) -> _Suspicion:
        _watch_optimizers()
        _WATCHES.add(self)
        core = self._core
        asked = self._arming if core.is_armed() else _Asked.NOT
        snapshots = [_Snapshot(parameter) for parameter in sample]
        self._suspicion = _Suspicion(
            source, asked, snapshots, core.rounds_opened, load().elements_reduced_by_user()
        )
        return self._suspicion

    def _current(self) -> _Suspicion | None:
        if suspicion := self._suspicion:
            reduced = load().elements_reduced_by_user() - suspicion.elements_reduced_by_user
            elements = sum(each.parameter.numel() for each in suspicion.snapshots)
            # Gradients that are reduced by hand may be compressed.
            enough = min(elements, max(_FEWEST_REDUCED_ELEMENTS, elements // 100))
            if self._core.rounds_opened != suspicion.rounds_opened or reduced >= enough:
                self._suspicion = None
        return self._suspicion

    def _is_surely_unaveraged(self, suspicion: _Suspicion) -> bool:
        """Otherwise `.grad` may hold the last round's mean, which the user has only clipped."""
        has_had_no_round = self._core.rounds_opened == (self._rounds_at_last_update or 0)
        return has_had_no_round or any(each.gradient_state is None for each in suspicion.snapshots)

    def _norms(self, suspicion: _Suspicion) -> Sequence[torch.Tensor]:
        """Reading them waits for the device, so only the 1st, 2nd, 4th, 8th... update has any."""
        if self._updates & (self._updates + 1):
            return ()
        gradients = (each.parameter.grad for each in suspicion.snapshots)
        return [each.detach().abs().sum() for each in gradients if each is not None]

    def _note_update(self, suspicion: _Suspicion) -> None:
        self._suspicion = None
        self._updates += 1
        rounds, earlier = self._core.rounds_opened, self._rounds_at_last_update
        self._rounds_at_last_update = rounds
        if suspicion.source is _Source.LAYERS or rounds == earlier:
            self._warn(suspicion)
        elif suspicion.norms and not _is_capturing(suspicion.norms[0]):
            self._compared = suspicion
            self._core.set_digest(str([norm.item() for norm in suspicion.norms]))

    def _warn_of_second_derivatives(self, parameter: torch.Tensor) -> None:
        """An optimizer such as AdaHessian applies them inside its step, where nothing shows it."""
        gradient = parameter.grad
        if self._has_warned or gradient is None or gradient.grad_fn is None:
            return
        self._has_warned = True
        warnings.warn(
            f"flexreduce: {self._core.rank_name} called autograd.grad after a backward with "
            f"create_graph=True. The .grad of {self._name_of(parameter)!r} is the mean, but its "
            "derivatives are this rank's own. Average them with all_reduce before an optimizer "
            "uses them, or the replicas will drift.",
            RuntimeWarning,
            stacklevel=2,
        )

    def _error(self, suspicion: _Suspicion, action: str, outcome: str) -> SyncError:
        name = self._name_of(suspicion.snapshots[0].parameter)
        return SyncError(
            f"{self._core.rank_name} {action} {name!r} with a gradient from autograd.grad, which "
            f"no backward has averaged. {outcome}. Call model.sync_gradients() on every rank once "
            ".grad is written, or run these steps under no_sync() if they are meant to be local"
        )

    def _warn(self, suspicion: _Suspicion) -> None:
        self._suspicion = None
        if self._has_warned:
            return
        self._has_warned = True
        name, rank = self._name_of(suspicion.snapshots[0].parameter), self._core.rank_name
        if suspicion.source is _Source.AUTOGRAD_GRAD:
            cause = f"{rank} updated {name!r} after autograd.grad, with no backward in between"
            cure = "Call model.sync_gradients() on every rank once .grad is written"
        else:
            cause = f"a backward on {rank} reached {name!r} outside the wrapper's forward"
            cure = (
                "Call model(x) and not model.module(x), or call model.sync_gradients() on every "
                "rank after each such backward"
            )
        warnings.warn(
            f"flexreduce: {cause}, so its gradients were not averaged, and the replicas drift if "
            f"they are applied. {cure}. If they are meant to be local, use no_sync().",
            RuntimeWarning,
            stacklevel=2,
        )


def _is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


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
    """It waits for the first suspicion, so that other programs pay nothing for it."""
    register_optimizer_step_pre_hook(_before_any_step)
