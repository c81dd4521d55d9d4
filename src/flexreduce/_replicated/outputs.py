"""Finds the tensors in whatever a forward returns."""

from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module)
_MOST_OBJECT_DEPTH = 4  # An output may point at a trainer, and so at everything.


def _attributes(value: Any) -> Iterable[Any]:
    yield from getattr(value, "__dict__", {}).values()
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            yield getattr(value, name, None)


def differentiable_tensors(output: Any) -> list[Tensor]:
    """A tensor that is missed matters only on a rank whose backward reaches no parameter."""
    found: list[Tensor] = []
    seen: dict[int, Any] = {}
    pending = [(output, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.requires_grad:
                found.append(value)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            pending += [(item, depth) for item in value]
        elif isinstance(value, Mapping):
            pending += [(item, depth) for item in value.values()]
        elif depth < _MOST_OBJECT_DEPTH:
            pending += [(item, depth + 1) for item in _attributes(value)]
    return found
