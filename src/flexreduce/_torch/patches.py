"""Every function of torch's that flexreduce replaces. docs/how-it-works.md says when, and why."""

import functools
import pkgutil
from collections.abc import Callable
from enum import Enum
from typing import Any


class Patch(Enum):
    DDP_CONSTRUCTOR = "torch.nn.parallel.distributed:DistributedDataParallel", "__init__"
    FSDP1_CONSTRUCTOR = "torch.distributed.fsdp:FullyShardedDataParallel", "__init__"
    FSDP2_SET_UP = "torch.distributed.fsdp._fully_shard._fully_shard", "_init_param_group"
    REPLICATE = "torch.distributed._composable.replicate:_ReplicateState", "record_init_args"
    REPLICATE_SET_UP = "torch.distributed._composable.replicate_with_fsdp", "_init_param_group"
    JOIN_ENTER = "torch.distributed.algorithms.join:Join", "__enter__"
    JOIN_EXIT = "torch.distributed.algorithms.join:Join", "__exit__"
    GRAD_SCALER_CHECK = "torch.amp:GradScaler", "_check_scale_growth_tracker"

    def apply(self, replacement: Callable[..., Any]) -> Callable[[], None]:
        """`replacement` gets the original before its arguments. The result undoes the patch."""
        path, name = self.value
        try:
            owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
            original = getattr(owner, name)
        except (ImportError, AttributeError):
            # DDP's patch must go on working on a torch whose FSDP2 has changed.
            return lambda: None

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)
        return functools.partial(setattr, owner, name, original)
