"""Make ``DistributedDataParallel(...)`` build a FlexDDP, and FSDP2's ``fully_shard`` act as ours.

The patch replaces the class's constructor and leaves the class where it is. So it reaches
names that were bound at import, and ``isinstance`` checks hold during and after it.
"""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch.nn.parallel.distributed import DistributedDataParallel

from flexreduce._torch.patches import Patch
from flexreduce.integrations import replicate_patch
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


def _options_for(options: dict[str, Any], module: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    """A block may wrap several models, and each gets only its own experts."""
    if not options.get("expert_groups") or not hasattr(module, "modules"):
        return options
    own = {id(each) for each in (*module.modules(), *module.parameters())}
    groups = {key: group for key, group in options["expert_groups"].items() if id(key) in own}
    return {**options, "expert_groups": groups}


class ConstructorPatch:
    """Takes over DDP's constructor from its creation until ``undo``."""

    # Those of the innermost patch, which include those of the patches around it.
    current_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, options: dict[str, Any], on_wrap: Callable[[Any], None]) -> None:
        self._outer_options = ConstructorPatch.current_options
        ConstructorPatch.current_options = options = {**self._outer_options, **options}

        def construct(
            replaced: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any
        ) -> None:
            from flexreduce.ddp import FlexDDP

            if isinstance(wrapper, FlexDDP):  # Its own constructor, calling its base's.
                replaced(wrapper, *args, **kwargs)
                on_wrap(wrapper)
            else:
                wrapper.__class__ = _flexible_class(wrapper.__class__)
                FlexDDP.__init__(
                    wrapper, *args, **{**_options_for(options, *args, **kwargs), **kwargs}
                )

        self._restore = Patch.DDP_CONSTRUCTOR.apply(construct)

    def undo(self) -> None:
        self._restore()
        ConstructorPatch.current_options = self._outer_options


def patch_replicate(on_use: Callable[[], None] = lambda: None) -> Callable[[], None]:
    """Modules that are replicated from now on get the current options. The result undoes it."""
    options = ConstructorPatch.current_options
    return replicate_patch.patch_replicate(
        lambda: ConstructorPatch(options, on_wrap=lambda wrapper: None).undo, on_use
    )


class _PatchForChildren:
    """Patches each process that `multiprocessing` spawns, for as long as that lives.

    A new Process copies its parent's `_config`, and is unpickled in the child before its target
    runs. A variable would also reach scripts that Lightning runs again, and would patch those
    outside their own blocks. A forked child needs nothing, since it has the parent's classes.
    """

    _KEY = "flexreduce_patch"

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        self._outer = self._config.get(self._KEY)
        self._config[self._KEY] = self

    def undo(self) -> None:
        self._config[self._KEY] = self._outer

    def __getstate__(self) -> dict[str, Any]:
        # They name this process's modules and groups, which a child does not have.
        return {"_options": {**self._options, "expert_groups": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ConstructorPatch(self._options, on_wrap=lambda wrapper: None)
        ShardingPatch(on_shard=lambda is_ours: None)
        patch_replicate()


@contextmanager
def patch(**options: Any) -> Iterator[None]:
    """Within the block, every new DistributedDataParallel, in any thread, is a FlexDDP.

    A module that torch's ``fully_shard`` shards in it is as if ``flexreduce.fully_shard`` had, and
    both of torch's composable ``replicate`` functions are reached too.
    Ranks that the block spawns, as Lightning's ``ddp_spawn`` does, are patched too.

    Put it around the call that wraps the model, such as ``Trainer.train()`` or
    ``Accelerator.prepare()``. ``options`` are keyword arguments for FlexDDP. The wrappers stay
    FlexDDP after the block. In a distributed run, a block that did not turn flexreduce on warns.
    """
    # `flexreduce run` imports this module before torch is whole, and that one needs all of torch.
    from flexreduce.integrations._use_watch import UseWatch

    watch = UseWatch()
    with ExitStack() as undoing:
        undoing.callback(watch.stop)
        undoing.callback(ConstructorPatch(options, watch.note_use).undo)
        undoing.callback(ShardingPatch(watch.note_use).undo)
        undoing.callback(patch_replicate(watch.note_use))
        undoing.callback(_PatchForChildren(ConstructorPatch.current_options).undo)
        yield
    watch.warn_if_unused()
