"""Make ``DistributedDataParallel(...)`` build a FlexDDP, and FSDP2's ``fully_shard`` act as ours.

The patch replaces the class's constructor and leaves the class where it is. So it reaches
names that were bound at import, and ``isinstance`` checks hold during and after it.

Under `flexreduce run`, importing torch calls this module, so it may import torch only in functions.
"""

import functools
import multiprocessing
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from flexreduce._torch.patches import Patch
from flexreduce.integrations import sharding_patch
from flexreduce.integrations.sharding_patch import OnUse

# FlexDDP's keyword arguments from each `patch()` block, the innermost first, and from the launcher.
OPTIONS: ChainMap[str, Any] = ChainMap()
_CHILDREN_KEY = "flexreduce_patch"


@functools.cache
def _flexible_class(native_class: type) -> Any:
    """FlexDDP, or for a user's subclass of DDP, that subclass on top of FlexDDP."""
    from torch.nn.parallel import DistributedDataParallel

    from flexreduce.ddp import FlexDDP

    if native_class is DistributedDataParallel:
        return FlexDDP

    def reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return _blank_wrapper, (native_class,), self.__getstate__()

    return type(native_class.__name__, (native_class, FlexDDP), {"__reduce_ex__": reduce_ex})


def _blank_wrapper(native_class: type) -> Any:
    return object.__new__(_flexible_class(native_class))


def _options_for(module: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    """A block may wrap several models, and each gets only its own experts."""
    options = dict(OPTIONS)
    if not options.get("expert_groups") or not hasattr(module, "modules"):
        return options
    own = {id(each) for each in (*module.modules(), *module.parameters())}
    groups = {key: group for key, group in options["expert_groups"].items() if id(key) in own}
    return {**options, "expert_groups": groups}


def _construct(on_use: OnUse, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    from flexreduce.ddp import FlexDDP

    if isinstance(wrapper, FlexDDP):  # Its own constructor, calling its base's.
        original(wrapper, *args, **kwargs)
        on_use("FlexDDP", wrapper._flex_options["reduce_dtype"])
    else:
        wrapper.__class__ = _flexible_class(wrapper.__class__)
        FlexDDP.__init__(wrapper, *args, **{**_options_for(*args, **kwargs), **kwargs})


def _replicate(
    on_use: OnUse, original: Any, state: Any, module: Any, /, *args: Any, **kwargs: Any
) -> None:
    """torch builds this DDP in the module's first forward, which may come after the block."""
    original(state, module, *args, **kwargs)
    build, options = state.init, dict(OPTIONS)

    def build_patched(*args: Any, **kwargs: Any) -> None:
        with _with_options(options), apply_patches([Patch.DDP_CONSTRUCTOR]):
            build(*args, **kwargs)

    def wrapper() -> Any:
        if not state.has_initialized:
            state.lazy_init()
        return state._ddp

    def sync_gradients() -> None:
        """Takes the place of a backward. While gradient sync is off, it does nothing."""
        built = wrapper()  # The peers build theirs in their first forward.
        if not state._no_sync:
            built.sync_gradients()

    vars(module)["_flex_wrapper"] = wrapper  # For `accumulate`.
    state.init = build_patched
    if not hasattr(module, "sync_gradients"):
        vars(module)["sync_gradients"] = sync_gradients
    on_use(None, None)


_REPLACEMENTS: dict[Patch, Callable[..., None]] = {
    Patch.DDP_CONSTRUCTOR: _construct,
    Patch.FSDP1_CONSTRUCTOR: sharding_patch.construct_old_fsdp,
    Patch.FSDP2_SET_UP: sharding_patch.set_up,
    Patch.REPLICATE_SET_UP: sharding_patch.set_up,
    Patch.REPLICATE: _replicate,
}


def apply_patches(patches: Iterable[Patch], on_use: OnUse = lambda *_: None) -> ExitStack:
    """They last until the result is closed. What was wrapped or sharded meanwhile stays ours."""
    undoing = ExitStack()
    for each in patches:
        undoing.callback(each.apply(functools.partial(_REPLACEMENTS[each], on_use)))
    return undoing


@contextmanager
def _with_options(options: dict[str, Any]) -> Iterator[None]:
    OPTIONS.maps.insert(0, options)
    try:
        yield
    finally:
        del OPTIONS.maps[0]


class _PatchForChildren:
    """Patches each process that `multiprocessing` spawns, for as long as that lives.

    A new Process copies its parent's `_config`, and is unpickled in the child before its target
    runs. A variable would also reach scripts that Lightning runs again, and would patch those
    outside their own blocks. A forked child needs nothing, since it has the parent's classes.
    """

    def __init__(self) -> None:
        # The experts are this process's modules and groups, which a child does not have.
        self._options = {**OPTIONS, "expert_groups": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        OPTIONS.update(self._options)
        apply_patches(_REPLACEMENTS)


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
    from flexreduce.integrations._use_watch import UseWatch

    watch = UseWatch()
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    with _with_options(options), apply_patches(_REPLACEMENTS, watch.note_use) as undoing:
        undoing.callback(watch.stop)
        undoing.callback(config.__setitem__, _CHILDREN_KEY, config.get(_CHILDREN_KEY))
        config[_CHILDREN_KEY] = _PatchForChildren()
        yield
    watch.warn_if_unused()
