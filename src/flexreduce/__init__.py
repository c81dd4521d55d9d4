"""FlexDDP: a drop-in for DistributedDataParallel with exact gradients for any graph."""

import importlib
from typing import TYPE_CHECKING, Any

from flexreduce.diagnosis import Diagnosis, RankTimes
from flexreduce.errors import PeerBackwardError, RankLostError, SyncError
from flexreduce.stats import ModuleUsage, RoundStats, Stats

if TYPE_CHECKING:
    from flexreduce._steps.loop import accumulate
    from flexreduce.ddp import FlexDDP
    from flexreduce.integrations.patching import patch
    from flexreduce.sharded import fully_shard

__version__ = "0.1.0"
__all__ = [
    "Diagnosis",
    "FlexDDP",
    "ModuleUsage",
    "PeerBackwardError",
    "RankLostError",
    "RankTimes",
    "RoundStats",
    "Stats",
    "SyncError",
    "accumulate",
    "fully_shard",
    "patch",
]

# These import torch, which `python -m flexreduce run` must leave to the user's script.
_LAZY = {
    "FlexDDP": "flexreduce.ddp",
    "accumulate": "flexreduce._steps.loop",
    "fully_shard": "flexreduce.sharded",
    "patch": "flexreduce.integrations.patching",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'flexreduce' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
