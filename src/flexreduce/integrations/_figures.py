"""What the callbacks of all frameworks share."""

import logging

import torch.distributed as dist
from torch import nn

from flexreduce.diagnosis import Diagnosis

_LOG = logging.getLogger("flexreduce")


def diagnose(wrapped: nn.Module) -> Diagnosis | None:
    """Every rank must call it. It returns None if flexreduce does not serve this model."""
    for module in wrapped.modules():
        method = getattr(module, "diagnose", None)
        if getattr(method, "__module__", "").startswith("flexreduce."):
            return method()  # type: ignore[misc,no-any-return]
    return None


def figures(wrapped: nn.Module) -> dict[str, float]:
    """Every rank must call it."""
    found = diagnose(wrapped)
    if found is None or not found.step_seconds:
        return {}
    values = {
        "step_seconds": found.step_seconds,
        "compute_share": found.compute_seconds / found.step_seconds,
        "waiting_share": found.waiting_seconds / found.step_seconds,
        "communication_share": found.communication_seconds / found.step_seconds,
        "sent_megabytes": found.bytes_sent / 1e6,
        "skipped_megabytes": found.bytes_skipped / 1e6,
        "slowest_rank": -1 if found.slowest_rank is None else found.slowest_rank,
    }
    return {f"flexreduce/{name}": float(value) for name, value in values.items()}


def log_diagnosis(wrapped: nn.Module, way_in: str) -> None:
    """Every rank must call it. `way_in` says how to turn flexreduce on."""
    found = diagnose(wrapped)
    if not dist.is_initialized() or dist.get_rank() > 0:
        return
    # The user has asked for this, and Python shows nothing below a warning by default.
    if found is None:
        _LOG.warning("flexreduce was not on, so FlexDDPCallback has nothing to report: %s", way_in)
    else:
        _LOG.warning("flexreduce: %s", found)
