"""Checks FlexDDP's arguments, before any collective, and keeps those that the reducer needs."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

WIRE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_MIB = 1 << 20


@dataclass(frozen=True)
class Options:
    """A wrapper pickles these as a dict, so a new field needs a default."""

    bucket_bytes: tuple[int, ...] = ()
    keeps_gradients_apart: bool = False
    reduce_dtype: torch.dtype | None = None
    stall_seconds: float | None = None
    unused_rounds: int | None = None
    lazy_bucket_allocation: bool = False

    def with_defaults(self) -> "Options":
        stall, unused = self.stall_seconds, self.unused_rounds
        if stall is None:
            stall = _from_environment("FLEXREDUCE_STALL_SECONDS", 60, zero_allowed=False)
        if unused is None:
            name = "FLEXREDUCE_UNUSED_ROUNDS"
            unused = _count(name, _from_environment(name, 100, zero_allowed=True))
        return replace(self, stall_seconds=stall, unused_rounds=unused)


def _number(name: str, value: Any, zero_allowed: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (value > 0 or (zero_allowed and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero_allowed else 'positive'}: {value}")
    return value


def _count(name: str, value: Any) -> int:
    if not float(_number(name, value, zero_allowed=True)).is_integer():
        raise ValueError(f"{name} must be a whole number: {value}")
    return int(value)


def _from_environment(name: str, default: float, zero_allowed: bool) -> float:
    text = os.environ.get(name) or default
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {text!r}") from None
    return _number(name, value, zero_allowed)


def wants_shared_memory() -> bool:
    choice = os.environ.get("FLEXREDUCE_SHM") or "1"
    if choice not in ("0", "1"):
        raise ValueError(f"FLEXREDUCE_SHM must be 0 or 1, not {choice!r}")
    return choice == "1"


def _bucket_bytes(arguments: Mapping[str, Any]) -> tuple[int, ...]:
    name, sizes = "bucket_cap_mb_list", arguments.get("bucket_cap_mb_list")
    if not sizes:
        name, sizes = "bucket_cap_mb", [arguments.get("bucket_cap_mb")]
    checked = [_number(name, size, zero_allowed=True) for size in sizes if size is not None]
    if not all(map(math.isfinite, checked)):
        raise ValueError(f"{name} must be finite")
    return tuple(min(max(1, int(size * _MIB)), 1 << 62) for size in checked)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def wire_dtype(value: Any) -> torch.dtype | None:
    """A configuration file can give only the type's name."""
    for dtype in (None, *WIRE_DTYPES):
        if value is dtype or (dtype and value in (str(dtype), str(dtype).removeprefix("torch."))):
            return dtype
    names = ", ".join(map(str, WIRE_DTYPES))
    raise ValueError(
        f'reduce_dtype must be one of {names}, a name such as "bfloat16", or None, not {value!r}'
    )


def read_options(
    arguments: Mapping[str, Any], reduce_dtype: Any, stall_seconds: Any, unused_rounds: Any
) -> Options:
    """`arguments` are those of DDP's that the caller gave, by name."""
    if stall_seconds is not None:
        _number("stall_seconds", stall_seconds, zero_allowed=False)
    options = Options(
        bucket_bytes=_bucket_bytes(arguments),
        keeps_gradients_apart=not arguments.get("gradient_as_bucket_view", True),
        reduce_dtype=wire_dtype(reduce_dtype),
        stall_seconds=stall_seconds,
        unused_rounds=None if unused_rounds is None else _count("unused_rounds", unused_rounds),
        lazy_bucket_allocation=bool(arguments.get("lazy_bucket_allocation")),
    )
    options.with_defaults()  # A bad variable is reported now, too.
    wants_shared_memory()
    return options


def refuse_unsupported(arguments: Mapping[str, Any]) -> None:
    module = arguments["module"]
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if isinstance(arguments.get("process_group"), int):  # What new_group gives to non-members.
        raise ValueError(
            f"rank {torch.distributed.get_rank()} is not a member of process_group: wrap the "
            "model only on the ranks that are"
        )
    if arguments.get("mixed_precision") is not None:
        raise ValueError(
            "FlexDDP does not support mixed_precision: run the forward under torch.autocast, and "
            "pass reduce_dtype=torch.bfloat16 to send less"
        )
    if torch._dynamo.utils.get_optimize_ddp_mode() == "python_reducer":
        raise ValueError(
            'FlexDDP does not support torch._dynamo.config.optimize_ddp = "python_reducer", which '
            "would bypass its reducer: leave optimize_ddp at its default"
        )
    refuse_optimizer_in_backward(module)


def refuse_optimizer_in_backward(module: nn.Module) -> None:
    # TorchRec's sharded tables have such an optimizer, and are among the ignored parameters.
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "_in_backward_optimizers") and name not in ignored:
            raise ValueError(
                f"FlexDDP does not support _apply_optimizer_in_backward, which is set on {name!r}: "
                "a gradient may arrive more than once, so step the optimizer after backward"
            )
