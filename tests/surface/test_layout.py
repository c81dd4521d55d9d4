"""The parts of the source depend on each other in one direction."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def module_name(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


def test_python_modules_import_in_no_circle():
    paths = {module_name(path): path for path in ROOT.glob("src/flexreduce/**/*.py")}
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.module else ():
                submodule = f"{node.module}.{alias.name}"
                imports[name].add(submodule if submodule in paths else node.module)
    del imports["flexreduce"]  # It only gathers the public names, on their first use.
    assert "flexreduce.sharded._runner" in imports["flexreduce.sharded._negotiator"]
    TopologicalSorter(imports).prepare()


def test_cpp_folders_include_in_no_circle():
    includes = {}
    for path in ROOT.glob("csrc/*/**/*.*"):
        folder = path.relative_to(ROOT / "csrc").parts[0]
        used = set(re.findall(r'#include "(\w+)/', path.read_text()))
        includes.setdefault(folder, set()).update(used - {folder})
    assert "host" in includes["transport"]
    TopologicalSorter(includes).prepare()
