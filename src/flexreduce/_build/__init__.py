"""Compiles csrc/ against the running torch, once, and loads it.

The autograd and c10d headers are outside torch's stable ABI, so a binary serves exactly one torch.
A build is kept as ``<stamp>/<compiler>.so``. The stamp covers all that must match: the
sources, the flags, torch and Python. The file's name holds what is only preferred, so that a node
without a compiler can use what another built.
"""

import functools
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from . import cache, toolchain
from .compiling import Builder
from .errors import BuildError
from .sources import Files, group_into_units, read_sources, source_root

__all__ = ["BuildError", "build", "copy_build", "load"]

PREBUILT = Path(__file__).parent / "prebuilt"


def _stamp(files: Files) -> str:
    flags = (toolchain.language_flags(), toolchain.code_flags(), toolchain.user_flags())
    key = cache.digest(files, group_into_units(files), flags, toolchain.abi())
    return "torch{}.{}-{}".format(*toolchain.torch_release(), key)


def _file_name(compiler: toolchain.Compiler) -> str:
    return f"{cache.digest(compiler.version, compiler.command[1:])[:8]}.so"


def _find(stamp: str, compiler: toolchain.Compiler | None) -> Path | None:
    """A finished build, unless this machine could make one that suits it better."""

    def among(folders: Sequence[Path], pattern: str) -> Path | None:
        places = [folder / stamp for folder in folders if os.path.isdir(folder / stamp)]
        return next((path for place in places for path in sorted(place.glob(pattern))), None)

    caches = [folder / "modules" for folder in cache.readable_caches()]
    return among([PREBUILT], "*.so") or among(caches, _file_name(compiler) if compiler else "*.so")


def _say(message: str) -> None:
    sys.stderr.write(f"flexreduce: {message}\n")
    sys.stderr.flush()


def build(root: Path | None = None) -> Path:
    """Returns the extension's file, compiling it first if need be. Raises `BuildError`."""
    toolchain.check_supported()
    files = read_sources(root or source_root())
    stamp = _stamp(files)
    checks_warnings = toolchain.warnings_are_errors()
    if not checks_warnings and (found := _find(stamp, toolchain.find_compiler())):
        return found
    compiler, home = toolchain.require_compiler(), cache.writable_cache()
    target = home / "modules" / stamp / _file_name(compiler)

    def make(draft: Path) -> None:
        started = time.monotonic()
        _say(f"compiling for torch {toolchain.abi()[0]}, once, into {home} (a minute or two)")
        Builder(compiler, toolchain.user_flags()).make(files, group_into_units(files), draft)
        _say(f"compiled in {time.monotonic() - started:.0f} s")

    try:
        if checks_warnings and target.exists():
            cache.produce(target.parent / "checked" / target.name, make)
        return cache.produce(target, make)
    except OSError as error:
        raise BuildError(
            f"flexreduce could not build in {home} ({error}): set XDG_CACHE_HOME to a folder "
            "that you can write to and that has room."
        ) from error
    except BuildError as error:
        if not toolchain.is_torch_untested():
            raise
        raise toolchain.refusal(f"the build failed.\n{error}") from None


def copy_build(prebuilt: Path = PREBUILT, root: Path | None = None) -> Path:
    """Builds, and puts the result inside the package, where every user of it will find it."""
    built = build(root)
    target = prebuilt / built.parent.name / built.name
    cache.produce(target, functools.partial(shutil.copy, built))
    target.with_name(f".{target.name}.lock").unlink(missing_ok=True)
    return target


def _import(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"flexreduce could not load its build ({error}): delete {path} to compile it again, "
            "or set XDG_CACHE_HOME if its file system forbids running code."
        ) from error
    sys.modules[name] = module
    return module


@functools.cache
def load() -> ModuleType:
    """The extension module, which is also importable as ``flexreduce._C`` afterwards."""
    return _import("flexreduce._C", build())
