"""Refuses a model that is wrapped twice, whichever wrapper is outside."""

import warnings

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_CURE = (
    "so the model is wrapped twice. Wrap it once: where a framework wraps for you, give it the "
    "plain model and put flexreduce.patch() around that call"
)


def _is_reduced_by(outer: nn.Module, name: str, inner: nn.Module) -> bool:
    ignored = set(getattr(outer, "_ddp_params_and_buffers_to_ignore", ()))
    trained = (key for key, value in inner.named_parameters(name) if value.requires_grad)
    return not ignored.issuperset(trained)


def refuse_wrapper_inside(module: nn.Module, tolerated: type | None) -> None:
    """A `module` of the `tolerated` type only warns."""
    for name, child in module.named_modules():
        if not isinstance(child, DistributedDataParallel) or not _is_reduced_by(
            module, name, child
        ):
            continue
        subject = f"the submodule {name!r}" if name else "the module"
        message = f"{subject} is already a {type(child).__name__}, {_CURE}"
        if name or type(child) is not tolerated:
            raise ValueError(message)
        warnings.warn(f"flexreduce: {message}", RuntimeWarning, stacklevel=3)


def refuse_native_wrapper_outside(wrapper: nn.Module, outer: DistributedDataParallel) -> None:
    """Native DDP's constructor does not ask us, so this waits for its first forward."""
    for name, child in outer.module.named_modules():
        if child is wrapper and _is_reduced_by(outer.module, name, child):
            raise ValueError(f"this FlexDDP is inside a native DistributedDataParallel, {_CURE}")
