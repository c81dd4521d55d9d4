"""Compiles units side by side, and links them."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import toolchain
from .errors import BuildError
from .sources import Files, Unit

_MOST_JOBS = 4  # A unit that includes torch takes over a gigabyte to compile.
_WARNINGS = ("-Wall", "-Wextra", "-Werror")


@dataclass(frozen=True)
class Builder:
    compiler: toolchain.Compiler
    extra_flags: Sequence[str]

    def make(self, files: Files, units: Sequence[Unit], output: Path) -> None:
        """Makes a Python module if `output` ends in .so, and otherwise a program.

        It works in the folder of `output`, which must be this build's own.
        """
        folder, libraries = output.parent, toolchain.TORCH_ROOT / "lib"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        with ThreadPoolExecutor(min(_MOST_JOBS, len(os.sched_getaffinity(0)))) as pool:
            objects = list(pool.map(partial(self._compile, folder), units))
        # A module needs no rpath, since torch's libraries are loaded before it.
        is_module = output.suffix == ".so"
        kind = (
            ["-shared", "-ltorch_python"] if is_module else [f"-Wl,--as-needed,-rpath,{libraries}"]
        )
        flags = ["-pthread", f"-L{libraries}", *kind, "-ltorch", "-ltorch_cpu", "-lc10"]
        self._run(folder, *objects, *flags, "-o", output.name)

    def _compile(self, folder: Path, unit: Unit) -> str:
        source = folder / f"{unit.name}.cpp"
        source.write_text("".join(f'#include "{each}"\n' for each in unit.sources))
        flags = [*toolchain.language_flags(), *toolchain.code_flags(), unit.optimisation, "-Icsrc"]
        flags += [f"-isystem{each}" for each in toolchain.system_includes()]
        flags += _WARNINGS if toolchain.warnings_are_errors() else []
        self._run(folder, *flags, "-c", source.name, "-o", f"{unit.name}.o")
        return f"{unit.name}.o"

    def _run(self, folder: Path, *arguments: str) -> None:
        done = subprocess.run(
            [*self.compiler.command, *arguments, *self.extra_flags],
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder)},  # A killed compile leaves nothing elsewhere.
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            raise BuildError(
                f"flexreduce did not compile.\n{done.stdout}{done.stderr}\n"
                "`python -m flexreduce doctor` shows the compiler, and CXX chooses another."
            )
