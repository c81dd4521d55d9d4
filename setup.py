"""Ships csrc/ inside the package and, where torch is importable, a build for that torch."""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()
# True under `pip install --no-build-isolation`. Otherwise the first use compiles.
HAS_TORCH = importlib.util.find_spec("torch") is not None


class BuildWithSources(build_py):
    def run(self) -> None:
        if self.editable_mode:  # A checkout finds csrc/ beside src/.
            return
        package = Path(self.build_lib) / "flexreduce"
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "csrc", package / "csrc")
        if HAS_TORCH:
            sys.path.insert(0, str(ROOT / "src"))
            from flexreduce._build import BuildError, copy_build

            try:
                copy_build(package / "_build" / "prebuilt", ROOT / "csrc")
            except BuildError as error:
                self.warn(f"not compiled ahead of time: {error}")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
