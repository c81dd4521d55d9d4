"""Keeps operators out of the sight of a selective activation checkpoint.

That matches the operators of its recomputation with those of its forward, by counting them. What a
rank gathers or reduces in between depends on its peers, so it would differ between the two.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils.checkpoint import SAC_IGNORED_OPS


def _set_modes(modes: list[Any]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


class HiddenFromCheckpoints:
    """Other dispatch modes stay on, such as those that count collectives or fake tensors."""

    def __enter__(self) -> None:
        modes = _get_current_dispatch_mode_stack()
        others = [each for each in modes if type(each).__module__ != "torch.utils.checkpoint"]
        self._to_restore = modes if others != modes else []
        if self._to_restore:
            _set_modes(others)

    def __exit__(self, *unused: object) -> None:
        if self._to_restore:
            _set_modes(self._to_restore)


def ignore_profiler_ranges() -> None:
    """FSDP2 may open more ranges in a recomputation than it did in the forward."""
    ranges = torch.ops.profiler
    SAC_IGNORED_OPS.add(ranges._record_function_enter_new.default)
    SAC_IGNORED_OPS.add(ranges._record_function_exit._RecordFunction)
