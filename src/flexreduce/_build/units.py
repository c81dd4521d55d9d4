"""Groups sources into a few unity units, since parsing torch's headers is most of a compile."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from .cache import digest
from .errors import BuildError

_QUOTED_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)

# Name, optimisation, patterns. A source joins the first unit that matches it.
_LAYOUT = (
    ("bindings", "-O1", ("bindings.cpp", "python/*.cpp")),
    ("cuda_kernels", "-O3", ("*.cu",)),
    ("cuda_host", "-O2", ("kernels/cuda/*.cpp",)),
    ("cpu_kernels", "-O3", ("kernels/cpu/*.cpp",)),
    ("schedule", "-O2", ("schedule/*.cpp",)),
    ("core", "-O2", ("*.cpp",)),
)


@dataclass(frozen=True)
class Unit:
    """A snapshot, so that an edit during a compile cannot be cached under the old content's key."""

    name: str
    optimisation: str
    sources: tuple[str, ...]
    include_root: str
    files: dict[str, bytes]  # The sources and every project header that they reach.

    @property
    def needs_cuda(self) -> bool:
        return self.name.startswith("cuda_") or self.needs_nvcc

    @property
    def needs_nvcc(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    def key(self) -> str:
        return digest(self.optimisation, self.sources, sorted(self.files.items()))

    def write(self, folder: Path) -> str:
        """Lays the snapshot out in `folder`, and returns the name of the file to compile."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        unity = folder / f"{self.name}.{'cu' if self.needs_nvcc else 'cpp'}"
        unity.write_text("".join(f'#include "{source}"\n' for source in self.sources))
        return unity.name


def source_root() -> Path:
    """csrc/ is inside an installed package, and beside src/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parents[1] / "csrc"


def read_unit(name: str, optimisation: str, sources: Iterable[Path], root: Path) -> Unit:
    paths = [Path(os.path.abspath(source)) for source in sources]
    contents: dict[Path, bytes] = {}
    pending = list(paths)
    while pending:
        path = pending.pop()
        if path in contents:
            continue
        contents[path] = path.read_bytes()
        for header in _QUOTED_INCLUDE.findall(contents[path]):
            places = (Path(os.path.abspath(f / header.decode())) for f in (path.parent, root))
            pending += [place for place in places if place.is_file()][:1]
    base = os.path.commonpath([root.parent, *contents])
    return Unit(
        name,
        optimisation,
        sources=tuple(os.path.relpath(path, base) for path in paths),
        include_root=os.path.relpath(root, base),
        files={os.path.relpath(path, base): content for path, content in contents.items()},
    )


def find_units(root: Path) -> list[Unit]:
    if not (root / "bindings.cpp").is_file():
        raise BuildError(f"flexreduce's C++ sources are missing from {root}: reinstall it.")
    remaining = sorted(path.relative_to(root).as_posix() for path in root.rglob("[!.]*.c*"))
    units = []
    for name, optimisation, patterns in _LAYOUT:
        taken = [path for path in remaining if any(fnmatch(path, each) for each in patterns)]
        remaining = [path for path in remaining if path not in taken]
        if taken:
            units.append(read_unit(name, optimisation, [root / path for path in taken], root))
    # The largest go first, so that the compiles end together.
    return sorted(units, key=lambda unit: -sum(map(len, unit.files.values())))
