"""Python runs this at start-up in every process under ``python -m flexreduce run``."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class PatchOnImport:
    """Applies patches when their module has run, and costs nothing where that is never imported."""

    def __init__(self, module: str, *patches: str) -> None:
        self._module, self._patches = module, patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            try:
                from flexreduce.integrations import launcher
            except ImportError as error:  # The script started a Python of another environment.
                print(
                    f"flexreduce run: FlexDDP is off in {sys.executable}: {error}", file=sys.stderr
                )
            else:
                launcher.patch_for_good(self._patches)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def run_hidden_sitecustomize() -> None:
    """Run the environment's own ``sitecustomize``, which this file stands in front of."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path[:0] = [
    PatchOnImport("torch.nn.parallel.distributed", "DDP_CONSTRUCTOR"),
    PatchOnImport("torch.distributed.fsdp", "FSDP1_CONSTRUCTOR", "FSDP2_SET_UP"),
    PatchOnImport("torch.distributed._composable.replicate", "REPLICATE"),
    PatchOnImport("torch.distributed._composable.replicate_with_fsdp", "REPLICATE_SET_UP"),
]
run_hidden_sitecustomize()
