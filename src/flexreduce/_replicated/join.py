"""FlexDDP inside torch's `Join`, for ranks whose inputs run out at different times.

torch has a rank that has joined guess from each forward what the others will do. Here they tell it
over the host channel, so it also follows repeated and failed backwards and `sync_gradients()`.

Other joinables, such as ZeroRedundancyOptimizer, still count on torch's loop. With one of those,
the work is cut into torch's *iterations*: one begins with a forward, and for each of our wrappers
it ends with a round that succeeds, or with a forward that will have none.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from torch.distributed.algorithms.join import Join, Joinable, JoinHook, _JoinConfig

from flexreduce._build import load
from flexreduce._torch.engine import is_in_backward
from flexreduce._torch.patches import Patch


class FlexJoinHook(JoinHook):
    def __init__(self, ddp: Any, divide_by_initial_world_size: bool) -> None:
        _watch_blocks()
        self.ddp = ddp
        self.divides_by_active_ranks = not divide_by_initial_world_size
        ddp._divide_by_initial_world_size = divide_by_initial_world_size
        ddp.logger._set_uneven_input_join()

    def main_hook(self) -> None:
        self.ddp.reducer.join_loop.serve_iteration(self.ddp)

    def post_hook(self, is_last_joiner: bool) -> None:
        block = self.ddp.reducer.join_loop
        self.ddp._sync_final_model(is_last_joiner and block.may_be_last_joiner)


class JoinLoop:
    """One `with Join(...)` on one rank. A wrapper's reducer has it only while the block runs."""

    def __init__(self, join: Join, hooks: list[FlexJoinHook]) -> None:
        # torch cannot tell who joined last from steps that it does not see.
        self.may_be_last_joiner = True
        self._rounds_at_last_forward = self._forwards_since_round = 0
        self._join = join
        self._wrappers = [hook.ddp for hook in hooks]
        self._throws = join._throw_on_early_termination
        self._has_other_joinables = len(hooks) < len(join._joinables)
        self._in_iteration: set[Any] = set()  # The wrappers that have had their forward.
        # The wrappers that have not finished this iteration. The value is None until a
        # synchronising forward, and then the wrapper's number of rounds at that forward.
        self._unfinished: dict[Any, int | None] = {}
        self._served: Counter[int] = Counter()  # Parts that are over, by the wrapper's number.
        for hook in hooks:
            # DDP's own forward is not to notify the Join, so none of ours counts as the first.
            hook.ddp._join_config = _JoinConfig(True, self._throws, is_first_joinable=False)
            hook.ddp.reducer.join_loop = self
            hook.ddp.reducer.core.begin_join(
                hook.divides_by_active_ranks, self._has_other_joinables
            )

    def end(self) -> None:
        for wrapper in self._wrappers:
            wrapper._join_config = _JoinConfig.construct_disabled_join_config()
            wrapper.reducer.join_loop = None
            wrapper.reducer.core.end_join()

    # On a rank that is active.

    def before_forward(self, wrapper: Any) -> None:
        self._forwards_since_round = self._count_forwards_since_round() + 1
        self._rounds_at_last_forward = self._rounds()
        if not self._counts_iterations():
            return
        # To throw in time, every forward of the first joinable must ask who has joined.
        is_first = wrapper is self._join._joinables[0]
        if is_first if self._throws else self._begins_iteration(wrapper):
            self._begin_iteration()
        self._begin_part(wrapper)

    def after_forward(self, wrapper: Any, synchronises: bool) -> None:
        if not self._counts_iterations() or self._unfinished[wrapper] is not None:
            return
        if synchronises:
            self._unfinished[wrapper] = wrapper.reducer.rounds()
        elif not self._throws:
            del self._unfinished[wrapper]
            wrapper.reducer.core.announce_no_round()

    def before_sync_gradients(self, reducer: Any) -> None:
        """Stands in for the forward, if this rank has skipped that too."""
        if not self._counts_iterations():
            return
        wrapper = next(each for each in self._wrappers if each.reducer is reducer)
        if self._begins_iteration(wrapper):
            self._begin_iteration()
        self._begin_part(wrapper)
        self.after_forward(wrapper, synchronises=True)

    def _rounds(self) -> int:
        return sum(wrapper.reducer.rounds() for wrapper in self._wrappers)

    def _count_forwards_since_round(self) -> int:
        return self._forwards_since_round if self._rounds() == self._rounds_at_last_forward else 0

    def _counts_iterations(self) -> bool:
        return (self._throws or self._has_other_joinables) and not is_in_backward()

    def _is_unfinished(self, wrapper: Any) -> bool:
        return self._unfinished.get(wrapper, -1) in (None, wrapper.reducer.rounds())

    def _begins_iteration(self, wrapper: Any) -> bool:
        is_again = wrapper in self._in_iteration and not self._is_unfinished(wrapper)
        return is_again or not self._in_iteration

    def _begin_iteration(self) -> None:
        self._in_iteration.clear()
        first = self._join._joinables[0]
        if first in self._wrappers:
            notifier = SimpleNamespace(
                _join_config=_JoinConfig(True, self._throws, is_first_joinable=True),
                join_device=first.join_device,
                join_process_group=first.join_process_group,
            )
            Join.notify_join_context(cast(Joinable, notifier))

    def _begin_part(self, wrapper: Any) -> None:
        self._in_iteration.add(wrapper)
        if not self._is_unfinished(wrapper):
            self._unfinished[wrapper] = None

    # On a rank that has joined.

    def serve_before_exit(self) -> None:
        """Leaves the ranks at the start of an iteration, where torch's loop expects them."""
        if self._throws:
            return
        if not self._has_other_joinables:
            forwards = self._count_forwards_since_round()
            while self._serve():
                pass
            # Of the ranks that were in the last round, the one that went on longest is the last.
            claim = f"{sys.maxsize - forwards:020}" if self.may_be_last_joiner else ""
            self.may_be_last_joiner = self._wrappers[0].reducer.core.exchange_least(claim) == claim
            return
        if not any(map(self._is_unfinished, self._wrappers)):
            return
        # This rank's inputs have run out in the middle of an iteration, as after a failed round.
        finished = {each for each in self._in_iteration if not self._is_unfinished(each)}
        hooks = [(hook, getattr(hook, "ddp", None)) for hook in self._join._join_hooks]
        first = min(
            at for at, (_, ddp) in enumerate(hooks) if ddp in set(self._wrappers) - finished
        )
        for hook, ddp in hooks[first:]:
            if ddp not in finished:
                hook.main_hook()

    def serve_iteration(self, wrapper: Any) -> None:
        while not self._served[wrapper.reducer.core.number_in_group]:
            if not self._serve():
                return
        self._served[wrapper.reducer.core.number_in_group] -= 1

    def _serve(self) -> bool:
        """Takes part in the active ranks' next step. Returns False if there are none."""
        for wrapper in self._wrappers:
            wrapper.reducer.parameters.prepare_for_backward()
        extension = load()
        step, number = extension.serve_active_ranks([each.reducer.core for each in self._wrappers])
        if step in (extension.Step.ROUND, extension.Step.NO_ROUND):
            self._served[number] += 1
        if step == extension.Step.ROUND:
            self.may_be_last_joiner = False
            for wrapper in self._wrappers:
                wrapper.require_forward_param_sync |= wrapper.reducer.core.buffers.are_due
        return bool(step != extension.Step.ALL_JOINED)


def _enter_block(enter: Callable[..., Any], join: Join) -> Any:
    hooks = [hook for hook in join._join_hooks if isinstance(hook, FlexJoinHook)]
    if hooks and join._enable:
        vars(join)["_flex_block"] = JoinLoop(join, hooks)
    return enter(join)


def _exit_block(exit_: Callable[..., Any], join: Join, kind: type | None, *details: Any) -> Any:
    block = vars(join).pop("_flex_block", None)
    try:
        if block and kind is None:
            block.serve_before_exit()
        return exit_(join, kind, *details)
    finally:
        if block:
            block.end()


@functools.cache
def _watch_blocks() -> None:
    """Join tells its joinables neither of a block's start, nor of an end by an exception."""
    Patch.JOIN_ENTER.apply(_enter_block)
    Patch.JOIN_EXIT.apply(_exit_block)
