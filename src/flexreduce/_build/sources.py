"""The files that a build reads, and how they are grouped for the compiler."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from .errors import BuildError

# Contents by path. Files are read once, so that an edit during a compile cannot be cached under
# the old content's name.
Files = Mapping[str, bytes]

# Name, optimisation, patterns. A source that matches no pattern joins "core". The slowest units
# come first, so that the compiles end together.
_LAYOUT = (
    ("bindings", "-O1", ("csrc/bindings.cpp", "csrc/python/*.cpp")),
    ("core", "-O2", ()),
    ("cpu_kernels", "-O3", ("csrc/kernels/cpu/*.cpp",)),
    ("schedule", "-O2", ("csrc/schedule/*.cpp",)),
)


@dataclass(frozen=True)
class Unit:
    """Sources that are compiled as one, since parsing torch's headers is most of a compile."""

    name: str
    optimisation: str
    sources: tuple[str, ...]


def source_root() -> Path:
    """csrc/ is inside an installed package, and beside src/ in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parents[1] / "csrc"


def read_folder(folder: Path, name: str) -> dict[str, bytes]:
    """The folder's C++ files, as if it were called `name`."""
    paths = (path for path in folder.rglob("[!.]*") if path.suffix in (".h", ".cpp"))
    return {f"{name}/{path.relative_to(folder)}": path.read_bytes() for path in sorted(paths)}


def read_sources(root: Path) -> dict[str, bytes]:
    if not (root / "bindings.cpp").is_file():
        raise BuildError(f"flexreduce's C++ sources are missing from {root}: reinstall it.")
    return read_folder(root, "csrc")


def group_into_units(paths: Iterable[str]) -> list[Unit]:
    members: dict[str, list[str]] = {name: [] for name, _, _ in _LAYOUT}
    unit_of = {pattern: name for name, _, patterns in _LAYOUT for pattern in patterns}
    for path in paths:
        if not path.endswith(".h"):
            matching = (name for pattern, name in unit_of.items() if fnmatch(path, pattern))
            members[next(matching, "core")].append(path)
    return [Unit(name, level, tuple(members[name])) for name, level, _ in _LAYOUT]
