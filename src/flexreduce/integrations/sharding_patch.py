"""Make torch's ``fully_shard`` act as ``flexreduce.fully_shard``.

The same goes for the ``replicate`` that is built on FSDP2.

Frameworks bind the name ``fully_shard`` when they are imported. So the patch leaves that function
alone, and replaces a helper that it calls once for each module that it shards.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from flexreduce._torch.patches import Patch

IN_FSDP = (Patch.FSDP1_CONSTRUCTOR, Patch.FSDP2_SET_UP)
IN_REPLICATE = (Patch.REPLICATE_SET_UP,)
_OLD_FSDP_ADVICE = (
    "flexreduce does not reach FullyShardedDataParallel (FSDP1), so this model trains without it, "
    "and its ranks must all run the same graph. Move to FSDP2: call fully_shard on each layer and "
    "then on the model, set fsdp_version=2 under Accelerate or Trainer, or use "
    "ModelParallelStrategy under Lightning. See docs/sharded.md."
)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


class ShardingPatch:
    """Lasts from its creation until ``undo``. What was sharded meanwhile stays ours."""

    def __init__(
        self, on_shard: Callable[[bool], None], patches: Sequence[Patch] = IN_FSDP + IN_REPLICATE
    ) -> None:
        """`on_shard` is called for each module given to either FSDP, with whether it is ours."""
        self._on_shard = on_shard
        self._undoing = ExitStack()
        for patch in patches:
            is_old = patch is Patch.FSDP1_CONSTRUCTOR
            self._undoing.callback(
                patch.apply(self._construct_old_fsdp if is_old else self._take_over)
            )

    def _construct_old_fsdp(self, original: Any, *args: Any, **kwargs: Any) -> None:
        _warn_once(_OLD_FSDP_ADVICE)
        self._on_shard(False)
        original(*args, **kwargs)

    def _take_over(self, original: Any, *args: Any, **kwargs: Any) -> None:
        from flexreduce._torch.fsdp_names import reason_to_refuse

        original(*args, **kwargs)
        if reason := reason_to_refuse():
            # An error would break a script that uses the patch for DDP, and FSDP2 beside it.
            _warn_once(f"{reason}. Until then, this model trains on torch's own FSDP2.")
            self._on_shard(False)
            return
        from flexreduce.sharded._process import take_over

        state, _, _, mesh_info = args[:4]
        take_over(state, mesh_info.mesh)
        self._on_shard(True)

    def undo(self) -> None:
        self._undoing.close()
