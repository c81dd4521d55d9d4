"""Make torch's composable ``replicate``, the one that is built on DDP, build a FlexDDP.

It builds its DDP in the module's first forward, which may come after the patch has ended.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from flexreduce._torch.patches import Patch


def patch_replicate(
    patch_constructor: Callable[[], Callable[[], None]], on_use: Callable[[], None]
) -> Callable[[], None]:
    """Like `patch_constructor`, which is to patch DDP's, it returns the function that undoes it."""

    def record(original: Any, state: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(state, module, *args, **kwargs)
        build = state.init

        def build_patched(*args: Any, **kwargs: Any) -> None:
            undo = patch_constructor()
            try:
                build(*args, **kwargs)
            finally:
                undo()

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
        on_use()

    return Patch.REPLICATE.apply(record)
