"""Checks, on a torch that is newer than any we have tested, the facts that exactness rests on.

Each check runs a small graph through the real reducer, on a group of one rank whose all-reduce
triples its tensor. A gradient is then three times the unwrapped one only if every part of it was
reduced exactly once.
"""

import copy
import functools
import os
import queue
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flexreduce._build import load, toolchain
from flexreduce._replicated.options import Options
from flexreduce._replicated.reducer import Reducer

_OVERRIDE = "FLEXREDUCE_ALLOW_UNTESTED_TORCH"
_FACTOR = 3
_PATIENCE_SECONDS = 120
Body = Callable[[nn.ParameterList], Tensor]


class _TriplingGroup(dist.ProcessGroup):
    def allreduce(self, tensors: list[Tensor], *_: Any) -> Any:  # type: ignore[override]
        tensors[0].mul_(_FACTOR)
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


class _Trial:
    """Three weights under a reducer, each in its own bucket, past the first round."""

    def __init__(self) -> None:
        # Nothing here draws a random number, so the user's seed is not disturbed.
        values = (torch.full((2,), 2.0 + at, dtype=torch.float64) for at in range(3))
        self.weights = nn.ParameterList(values)
        self._twin = copy.deepcopy(self.weights)
        self._group = _TriplingGroup(0, 1)  # type: ignore[call-arg]
        options = Options(bucket_bytes=(1,), unused_rounds=0)
        self.reducer = Reducer(self.weights, set(), self._group, torch.device("cpu"), options)
        self.reducer.connect()
        self.reducer.core.promise_static_graph()  # Or a group written in Python gets no overlap.
        self.forward(_product).backward()

    def forward(self, body: Body) -> Tensor:
        self.weights.zero_grad()
        self.reducer.begin_forward()
        output = body(self.weights)
        self.reducer.end_forward(output, is_sync_enabled=True)
        return output

    def is_exact(self, body: Body) -> bool:
        """Runs enough steps for the plan to stand, and for predictions to be used."""
        self._twin.zero_grad()
        body(self._twin).backward()
        expected = [None if w.grad is None else (_FACTOR * w.grad).tolist() for w in self._twin]
        for _ in range(4):
            before = self.reducer.rounds()
            self.forward(body).backward()
            got = [None if w.grad is None else w.grad.tolist() for w in self.weights]
            if got != expected or self.reducer.rounds() != before + 1:
                return False
        return True


def _product(weights: nn.ParameterList) -> Tensor:
    return (weights[0] * weights[1] * weights[2]).sum()  # type: ignore[no-any-return]


def _reentrant(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return checkpoint(function, x, use_reentrant=True, preserve_rng_state=False)  # type: ignore[no-any-return]


def _closes_after_the_last_gradient(trial: _Trial) -> bool:
    return trial.is_exact(_product) and trial.is_exact(lambda w: (w[0] * w[2]).sum())


def _finds_the_outermost_end(trial: _Trial) -> bool:
    def shared(weights: nn.ParameterList) -> Tensor:
        def layer(x: Tensor) -> Tensor:
            return _reentrant(weights[1].mul, x) * weights[2]  # type: ignore[no-any-return]

        return _reentrant(layer, _reentrant(layer, weights[0] * 2)).sum()

    if not trial.is_exact(shared):
        return False
    # Here the round opens in an inner backward, and must not close until the outer one ends.
    start, before = torch.ones(2, dtype=torch.float64, requires_grad=True), trial.reducer.rounds()

    def wrapped(x: Tensor) -> Tensor:
        return x * trial.forward(_product)

    _reentrant(wrapped, _reentrant(wrapped, start)).sum().backward()
    return trial.reducer.rounds() == before + 1


def _sets_a_sent_gradient_aside(trial: _Trial) -> bool:
    def late(weights: nn.ParameterList) -> Tensor:
        def add_more(_: Tensor) -> None:
            with torch.enable_grad():
                weights[2].square().sum().backward()

        hidden = weights[0] * 2
        if hidden.requires_grad:
            hidden.register_hook(add_more)
        return (hidden * weights[1] * weights[2]).sum()  # type: ignore[no-any-return]

    return trial.is_exact(late) and trial.reducer.stats().last.late_gradients == 1


def _tells_grad_from_backward(trial: _Trial) -> bool:
    before = trial.reducer.rounds()
    torch.autograd.grad(trial.forward(_product), list(trial.weights))
    return trial.reducer.rounds() == before


def _hears_of_a_failure(trial: _Trial) -> bool:
    def failing(weights: nn.ParameterList) -> Tensor:
        hidden = weights[0] * 2
        hidden.register_hook(lambda _: 1 / 0)
        return (hidden * weights[2]).sum()  # type: ignore[no-any-return]

    with suppress(ZeroDivisionError):
        trial.forward(failing).backward()
    return trial.is_exact(_product)


def _finds_the_call_that_made_a_node(trial: _Trial) -> bool:
    call, before = load().ModuleCall(-1, None), trial.weights[0] * 2
    load().set_running_call(call)
    output = before.sin().cos()
    load().set_running_call(None)
    entries, _ = load().calls_in_graph((output.sum(),), False)
    return bool(entries == [(output.grad_fn, call)])


_FACTS: dict[str, Callable[[_Trial], bool]] = {
    "a backward's final callback runs after its last gradient": _closes_after_the_last_gradient,
    "an inner backward can be told from the outermost one": _finds_the_outermost_end,
    "an accumulator's hooks run before and after it adds": _sets_a_sent_gradient_aside,
    "autograd.grad can be told from backward": _tells_grad_from_backward,
    "a failed backward drops its callbacks before it raises": _hears_of_a_failure,
    "a node's number shows which call of a module made it": _finds_the_call_that_made_a_node,
}


def _check(fact: str, verdicts: queue.SimpleQueue[str | None]) -> None:
    try:
        verdicts.put(None if _FACTS[fact](_Trial()) else f"it is no longer true that {fact}")
    except Exception as error:
        verdicts.put(f"checking that {fact} raised {error!r}")


@functools.cache
def find_broken_fact() -> str | None:
    """Each check has a thread, which lacks the caller's modes and can be left if it hangs."""
    verdicts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for fact in _FACTS:
        with torch.autograd.set_detect_anomaly(False):  # It would report the scripted failure.
            threading.Thread(target=_check, args=(fact, verdicts), daemon=True).start()
            try:
                if broken := verdicts.get(timeout=_PATIENCE_SECONDS):
                    return broken
            except queue.Empty:
                return f"checking that {fact} did not finish"
    return None


@functools.cache
def admit_torch() -> None:
    """Raises `BuildError` if the running torch is untested and fails the self-check."""
    if not toolchain.is_torch_untested():
        return
    broken, is_overridden = find_broken_fact(), os.environ.get(_OVERRIDE) == "1"
    if broken and not is_overridden:
        raise toolchain.refusal(f"{broken}. {_OVERRIDE}=1 runs it anyway.")
    if broken:
        news = f"It FAILED the self-check, so gradients may be wrong: {broken}."
    else:
        news = f"It passed the self-check, so training goes on. {_OVERRIDE}=1 hides this warning."
    if (broken or not is_overridden) and (not dist.is_initialized() or dist.get_rank() == 0):
        message = f"flexreduce has not been tested on torch {torch.__version__}. {news}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
