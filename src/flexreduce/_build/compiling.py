"""Compiles units to objects, each cached by its content, and links them."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import cache, cuda, toolchain
from .errors import BuildError
from .units import Unit

_MOST_JOBS = 4  # A unit that includes torch takes over a gigabyte to compile.
_WARNINGS = ("-Wall", "-Wextra", "-Werror")
_TORCH_LIBRARIES = ("torch", "torch_cpu", "c10")


def _run(command: Sequence[str], folder: Path) -> None:
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder)},  # A killed compile leaves nothing elsewhere.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        raise BuildError(
            f"flexreduce did not compile.\n$ {shlex.join(command)}\n{done.stdout}\n"
            "`python -m flexreduce doctor` shows the tools in use; CXX and CUDA_HOME choose others."
        )


@dataclass(frozen=True)
class Builder:
    compiler: toolchain.Compiler
    toolkit: cuda.Toolkit | None
    extra_flags: Sequence[str]

    def _flags(self, unit: Unit) -> list[str]:
        flags = [*toolchain.language_flags(), unit.optimisation]
        host = [*toolchain.code_flags(), *self.extra_flags]
        if self.toolkit:
            flags.append("-DFLEXREDUCE_CUDA")
        if not (self.toolkit and unit.needs_nvcc):
            return flags + host
        # nvcc splits its host options at commas.
        flags += ["-Xcompiler=" + flag.replace(",", "\\,") for flag in host]
        flags += ["--expt-relaxed-constexpr", "--fmad=false"]
        return flags + cuda.architecture_flags(self.toolkit)

    def _command(self, unit: Unit, strict: bool) -> list[str]:
        command = list(self.compiler.command)
        warnings = list(_WARNINGS)
        if self.toolkit and unit.needs_nvcc:
            host = next(word for word in reversed(command) if not word.startswith("-"))
            command = [self.toolkit.nvcc, "-ccbin", host]
            warnings = ["-Werror=all-warnings", *(f"-Xcompiler={flag}" for flag in _WARNINGS)]
        for folder in toolchain.system_includes():
            command += ["-isystem", str(folder)]
        # Naming the compiler's own folder again would break its #include_next.
        if self.toolkit and self.toolkit.include != Path("/usr/include"):
            command += ["-isystem", str(self.toolkit.include)]
        return [*command, f"-I{unit.include_root}", *(warnings if strict else [])]

    def _compile(self, unit: Unit) -> Path:
        flags = self._flags(unit)
        tools = (self.compiler.version, self.compiler.command[1:])
        nvcc = self.toolkit and self.toolkit.version
        key = cache.digest(unit.key(), flags, tools, nvcc, toolchain.abi())
        plain = cache.writable_cache() / "objects" / f"{unit.name}-{key}.o"
        checked = plain.with_suffix(".checked.o")  # Warnings change no code: it serves both.
        strict = toolchain.warnings_are_errors() or checked.exists()

        def make(draft: Path) -> None:
            source = unit.write(draft.parent)
            _run(
                [*self._command(unit, strict), *flags, "-c", source, "-o", draft.name], draft.parent
            )

        return cache.produce(checked if strict else plain, make)

    def compile(self, units: Sequence[Unit]) -> list[Path]:
        wanted = [unit for unit in units if self.toolkit or not unit.needs_cuda]
        pool = ThreadPoolExecutor(min(_MOST_JOBS, len(os.sched_getaffinity(0))))
        try:
            return list(pool.map(self._compile, wanted))
        finally:
            pool.shutdown(cancel_futures=True)

    def link(self, objects: Sequence[Path], output: Path) -> None:
        """Links a Python module if `output` ends in .so, and otherwise a program."""
        if output.suffix == ".so":  # torch's libraries are loaded first, so it needs no rpath.
            flags = ["-shared", *toolchain.link_flags([*_TORCH_LIBRARIES, "torch_python"])]
        else:
            flags = [f"-Wl,--as-needed,-rpath,{toolchain.TORCH_ROOT / 'lib'}"]
            flags += toolchain.link_flags(_TORCH_LIBRARIES)
        if self.toolkit:
            flags += ["-lc10_cuda", "-ltorch_cuda", str(self.toolkit.runtime)]
        command = [*self.compiler.command, *map(str, objects), *flags, *self.extra_flags]
        _run([*command, "-o", output.name], output.parent)
