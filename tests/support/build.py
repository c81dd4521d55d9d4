"""Compiles the tests' own C++, together with parts of csrc/, as the product's build would."""

from functools import cache, partial

from flexreduce import _build
from flexreduce._build import toolchain
from flexreduce._build.compiling import Builder
from flexreduce._build.sources import Unit, group_into_units, read_folder, read_sources, source_root
from support.launch import ROOT


def _make(file_name, source, make_units, flags=()):
    files = read_sources(source_root()) | read_folder(source.parent, "tests")
    units = make_units(files, f"tests/{source.name}")
    builder = Builder(toolchain.require_compiler(), [*toolchain.user_flags(), *flags])
    key = _build.cache.digest(_build._stamp(files), units, builder, str(toolchain.TORCH_ROOT))
    target = _build.cache.writable_cache() / "extras" / key / file_name
    return _build.cache.produce(target, partial(builder.make, files, units))


def _as_one_unit(patterns, files, own):
    parts = [path for pattern in patterns for path in sorted(source_root().glob(pattern))]
    members = [f"csrc/{path.relative_to(source_root())}" for path in parts]
    return [Unit("extra", "-O1", (*members, own))]


def build_program(source, patterns, flags):
    """`patterns` name files in csrc/. `flags`, such as a sanitizer's, also reach the link."""
    return _make(source.stem, source, partial(_as_one_unit, patterns), flags)


def _with_kernel_units(files, own):
    """Each kernel keeps its unit, and so its flags."""
    units = group_into_units(path for path in files if path.startswith("csrc/kernels/"))
    return [Unit("extra", "-O0", (own,)), *(unit for unit in units if unit.sources)]


@cache
def load_kernels():
    source, name = ROOT / "tests/kernels/bindings.cpp", "kernels_under_test"
    return _build._import(name, _make(f"{name}.so", source, _with_kernel_units))
