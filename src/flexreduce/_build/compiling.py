"""Has ninja compile units and link them."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import cache, toolchain
from .errors import BuildError
from .sources import Files, Unit

_MOST_JOBS = 4  # A unit that includes torch takes over a gigabyte to compile.
_WARNINGS = ("-Wall", "-Wextra", "-Werror")
_TORCH_LIBRARIES = ("-ltorch", "-ltorch_cpu", "-lc10")
_RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $compiler $in $libraries -o $out
"""


def _quote(words: Sequence[str]) -> str:
    """For the shell, and then for ninja."""
    return shlex.join(words).replace("$", "$$")


def _lay_out(files: Files, folder: Path) -> None:
    """A file that has not changed keeps its time, so ninja does not compile it again."""
    for path in folder.glob("*/**/*"):
        if path.is_file() and str(path.relative_to(folder)) not in files:
            path.unlink()
    last_built = max((path.stat().st_mtime for path in folder.glob("*.o")), default=0)
    for name, content in files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            # A node with a faster clock may have made the objects, and they must not look current.
            if path.stat().st_mtime <= last_built:
                os.utime(path, (last_built + 1, last_built + 1))


def _run_ninja(folder: Path) -> None:
    try:
        import ninja
    except ImportError as error:  # pip builds a package before it installs its dependencies.
        raise BuildError("flexreduce compiles with ninja: run pip install ninja.") from error
    jobs = min(_MOST_JOBS, len(os.sched_getaffinity(0)))
    done = subprocess.run(
        [os.path.join(ninja.BIN_DIR, "ninja"), "--quiet", f"-j{jobs}"],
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
            f"flexreduce did not compile.\n{done.stdout}\n"
            "`python -m flexreduce doctor` shows the tools in use; CXX chooses another compiler."
        )


@dataclass(frozen=True)
class Builder:
    compiler: toolchain.Compiler
    extra_flags: Sequence[str]

    def _compile_command(self, unit: Unit) -> list[str]:
        flags = [*toolchain.language_flags(), unit.optimisation, "-Icsrc"]
        for folder in toolchain.system_includes():
            flags += ["-isystem", str(folder)]
        flags += [*toolchain.code_flags(), *self.extra_flags]
        flags += _WARNINGS if toolchain.warnings_are_errors() else []
        return [*self.compiler.command, *flags]

    def _libraries(self, output: Path) -> list[str]:
        folder = toolchain.TORCH_ROOT / "lib"
        if output.suffix == ".so":  # torch's libraries are loaded first, so it needs no rpath.
            flags = ["-shared", *_TORCH_LIBRARIES, "-ltorch_python"]
        else:
            flags = [f"-Wl,--as-needed,-rpath,{folder}", *_TORCH_LIBRARIES]
        return ["-pthread", f"-L{folder}", *flags, *self.extra_flags]

    def make(self, name: str, files: Files, units: Sequence[Unit], output: Path) -> None:
        """Makes a Python module if `output` ends in .so, and otherwise a program.

        Objects are kept under `name`, so the next build compiles only what has changed.
        """
        files, lines, objects = dict(files), [_RULES], []
        for unit in units:
            unity = f"units/{unit.name}.cpp"
            files[unity] = "".join(f'#include "../{each}"\n' for each in unit.sources).encode()
            objects.append(f"{unit.name}.o")
            lines.append(f"build {objects[-1]}: compile {unity}")
            lines.append(f"  compiler = {_quote(self._compile_command(unit))}")
        lines.append(f"build linked: link {' '.join(objects)}")
        lines.append(f"  compiler = {_quote(self.compiler.command)}")
        lines.append(f"  libraries = {_quote(self._libraries(output))}\n")
        files["build.ninja"] = "\n".join(lines).encode()

        # ninja goes by times, which do not show that torch or the compiler has been replaced.
        key = cache.digest(toolchain.abi(), self.compiler.version, self.extra_flags)
        with cache.borrow_folder(cache.writable_cache() / "objects" / f"{name}-{key}") as folder:
            _lay_out(files, folder)
            _run_ninja(folder)
            (folder / "linked").replace(output)
