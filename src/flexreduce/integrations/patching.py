"""Make ``DistributedDataParallel(...)`` build a FlexDDP, and FSDP2's ``fully_shard`` act as ours.

The patch replaces the class's constructor and leaves the class where it is. So it reaches
names that were bound at import, and ``isinstance`` checks hold during and after it.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.nn.parallel.distributed import DistributedDataParallel

from flexreduce.integrations.sharding_patch import ShardingPatch


@functools.cache
def _flexible_class(native_class: type) -> Any:
    """FlexDDP, or for a user's subclass of DDP, that subclass on top of FlexDDP."""
    from flexreduce.ddp import FlexDDP

    if native_class is DistributedDataParallel:
        return FlexDDP

    def reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return _blank_wrapper, (native_class,), self.__getstate__()

    return type(native_class.__name__, (native_class, FlexDDP), {"__reduce_ex__": reduce_ex})


def _blank_wrapper(native_class: type) -> Any:
    return object.__new__(_flexible_class(native_class))


def group_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def launched_size() -> int:
    """The ranks that torchrun started: known before a group exists and after it is gone."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdigit() else 1


class ConstructorPatch:
    """Takes over DDP's constructor from its creation until ``undo``."""

    def __init__(self, **options: Any) -> None:
        self.has_wrapped = False
        self._replaced = replaced = DistributedDataParallel.__init__

        @functools.wraps(replaced)
        def construct(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            from flexreduce.ddp import FlexDDP

            if isinstance(wrapper, FlexDDP):  # Its own constructor, calling its base's.
                replaced(wrapper, *args, **kwargs)
                self.has_wrapped = True
            else:
                wrapper.__class__ = _flexible_class(wrapper.__class__)
                FlexDDP.__init__(wrapper, *args, **{**options, **kwargs})

        DistributedDataParallel.__init__ = construct  # type: ignore[method-assign,assignment]

    def undo(self) -> None:
        DistributedDataParallel.__init__ = self._replaced  # type: ignore[method-assign]


@contextmanager
def patch(**options: Any) -> Iterator[None]:
    """Within the block, every new DistributedDataParallel, in any thread, is a FlexDDP.

    A module that torch's ``fully_shard`` shards in it is as if ``flexreduce.fully_shard`` had.

    Put it around the call that wraps the model, such as ``Trainer.train()`` or
    ``Accelerator.prepare()``. ``options`` are keyword arguments for FlexDDP. The wrappers stay
    FlexDDP after the block. In a distributed run, a block that wrapped nothing warns.
    """
    constructor, sharding = ConstructorPatch(**options), ShardingPatch()
    try:
        yield
    finally:
        constructor.undo()
        sharding.undo()
    was_used = constructor.has_wrapped or sharding.has_seen_fsdp
    if not was_used and max(group_size(), launched_size()) > 1:
        warnings.warn(
            "flexreduce.patch() wrapped nothing: no DistributedDataParallel was built inside the "
            "block, and no module was sharded, so it did not turn flexreduce on. Put the block "
            "around the call that wraps the model (Trainer.train(), Accelerator.prepare()). "
            "DeepSpeed does not use DDP, and on CPUs neither does Trainer without use_cpu=True, "
            "nor Accelerator without cpu=True.",
            RuntimeWarning,
            stacklevel=3,
        )
