"""Compiles csrc/ against the running torch, once, and loads it.

The autograd and c10d headers are outside torch's stable ABI, so a binary serves exactly one torch.
A build is kept as ``<stamp>/<kernels>.<compiler>.so``. The stamp covers all that must match: the
sources, the flags, torch and Python. The file's name holds what is only preferred, so that a node
without a compiler or nvcc can use what another built.
"""

import functools
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

from . import cache, cuda, toolchain
from .compiling import Builder
from .errors import BuildError
from .units import Unit, find_units, read_unit, source_root

__all__ = ["BuildError", "build", "build_program", "copy_build", "load", "load_extension"]

PREBUILT = Path(__file__).parent / "prebuilt"


def _stamp(units: Sequence[Unit]) -> str:
    flags = (toolchain.language_flags(), toolchain.code_flags(), toolchain.user_flags())
    key = cache.digest([unit.key() for unit in units], flags, toolchain.abi())
    return "torch{}.{}-{}".format(*toolchain.torch_release(), key)


def _kernels(with_cuda: bool) -> str:
    return "-".join(["cuda", *sorted(set(cuda.named_architectures()))]) if with_cuda else "cpu"


def _file_name(with_cuda: bool, compiler: toolchain.Compiler) -> str:
    return f"{_kernels(with_cuda)}.{cache.digest(compiler.version, compiler.command[1:])[:8]}.so"


def _find(stamp: str, compiler: toolchain.Compiler | None) -> Path | None:
    """A finished build, unless this machine could make one that suits it better."""

    def among(folders: Sequence[Path], pattern: str) -> Path | None:
        places = [folder / stamp for folder in folders if os.path.isdir(folder / stamp)]
        return next((path for place in places for path in sorted(place.glob(pattern))), None)

    caches = [folder / "modules" for folder in cache.readable_caches()]
    everywhere = [PREBUILT, *caches]

    def exact(with_cuda: bool) -> Path | None:
        any_compiler = f"{_kernels(with_cuda)}.*.so"
        this_compiler = _file_name(with_cuda, compiler) if compiler else any_compiler
        return among([PREBUILT], any_compiler) or among(caches, this_compiler)

    if cuda.is_wanted():
        found = exact(True) or among([PREBUILT], "cuda*.so")
        if found or (compiler and cuda.find_toolkit()):
            return found
        return among(everywhere, "cuda*.so") or exact(False)
    return exact(False) or among([PREBUILT] if compiler else everywhere, "cuda*.so")


def _builder(flags: Sequence[str] = ()) -> Builder:
    toolkit = cuda.find_toolkit() if cuda.is_wanted() else None
    return Builder(toolchain.require_compiler(), toolkit, [*toolchain.user_flags(), *flags])


def _say(message: str) -> None:
    sys.stderr.write(f"flexreduce: {message}\n")
    sys.stderr.flush()


def build(root: Path | None = None) -> Path:
    """Returns the extension's file, compiling it first if need be. Raises `BuildError`."""
    toolchain.check_supported()
    units = find_units(root or source_root())
    stamp = _stamp(units)
    if found := _find(stamp, toolchain.find_compiler()):
        if toolchain.warnings_are_errors():
            _builder().compile(units)
        return found
    builder = _builder()
    folder = cache.writable_cache()

    def make(draft: Path) -> None:
        started = time.monotonic()
        _say(f"compiling for torch {toolchain.abi()[0]}, once, into {folder} (a minute or two)")
        if cuda.is_wanted() and not builder.toolkit:
            _say("no nvcc of torch's CUDA version (set CUDA_HOME), so ATen's kernels will serve")
        builder.link(builder.compile(units), draft)
        _say(f"compiled in {time.monotonic() - started:.0f} s")

    name = _file_name(builder.toolkit is not None, builder.compiler)
    try:
        return cache.produce(folder / "modules" / stamp / name, make)
    except OSError as error:
        raise BuildError(
            f"flexreduce could not build in {folder} ({error}): set XDG_CACHE_HOME to a folder "
            "that you can write to and that has room."
        ) from error


def copy_build(prebuilt: Path = PREBUILT, root: Path | None = None) -> Path:
    """Builds, and puts the result inside the package, where every user of it will find it."""
    built = build(root)
    target = prebuilt / built.parent.name / built.name

    def make(draft: Path) -> None:
        shutil.copy(built, draft)

    cache.produce(target, make)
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


def _build_extra(file_name: str, sources: Iterable[Path], flags: Sequence[str]) -> Path:
    builder = _builder(flags)
    objects = builder.compile([read_unit("extra", "-O1", sources, source_root())])
    key = cache.digest([path.name for path in objects], str(toolchain.TORCH_ROOT))
    target = cache.writable_cache() / "extras" / key / file_name
    return cache.produce(target, lambda draft: builder.link(objects, draft))


def load_extension(name: str, sources: Iterable[Path], flags: Sequence[str] = ()) -> ModuleType:
    """For tests: `sources`, as one unit with the core's flags, define PYBIND11_MODULE(name)."""
    return _import(name, _build_extra(f"{name}.so", sources, flags))


def build_program(name: str, sources: Iterable[Path], flags: Sequence[str] = ()) -> Path:
    """For tests: a program made of `sources`. `flags`, such as a sanitizer's, reach the link."""
    return _build_extra(name, sources, flags)
