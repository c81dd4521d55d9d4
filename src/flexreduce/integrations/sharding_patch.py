"""Make torch's ``fully_shard`` act as ``flexreduce.fully_shard``.

The same goes for the ``replicate`` that is built on FSDP2.

Frameworks bind the name ``fully_shard`` when they are imported. So the patch leaves that function
alone, and replaces a helper that it calls once for each module that it shards.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

# It hears of each module that a patch has seen: what of ours now serves it, if anything does yet,
# and the `reduce_dtype` of that.
OnUse = Callable[[str | None, Any], None]
_OLD_FSDP_ADVICE = (
    "flexreduce does not reach FullyShardedDataParallel (FSDP1), so this model trains without it, "
    "and its ranks must all run the same graph. Move to FSDP2: call fully_shard on each layer and "
    "then on the model, set fsdp_version=2 under Accelerate or Trainer, or use "
    "ModelParallelStrategy under Lightning. See docs/sharded.md."
)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def construct_old_fsdp(on_use: OnUse, original: Any, /, *args: Any, **kwargs: Any) -> None:
    _warn_once(_OLD_FSDP_ADVICE)
    on_use(None, None)
    original(*args, **kwargs)


def set_up(on_use: OnUse, original: Any, /, *args: Any, **kwargs: Any) -> None:
    from flexreduce._torch.fsdp_names import reason_to_refuse

    original(*args, **kwargs)
    if reason := reason_to_refuse():
        # An error would break a script that uses the patch for DDP, and FSDP2 beside it.
        _warn_once(f"{reason}. Until then, this model trains on torch's own FSDP2.")
        on_use(None, None)
        return
    from flexreduce.sharded._process import take_over

    state, _, _, mesh_info = args[:4]
    take_over(state, mesh_info.mesh)
    on_use("flexreduce.fully_shard", None)
