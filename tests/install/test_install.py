"""Installs as a newcomer would, into environments that borrow the running torch."""

import shutil
import site
import subprocess
import sys

import pytest

from support.launch import ROOT, run, torchrun_command
from support.marks import slow

pytestmark = pytest.mark.install
NOT_ACTIVATED = {"PYTHONPATH": "", "PATH": "/usr/bin:/bin"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel, an sdist and a git URL, all made from the working tree."""
    tree = tmp_path_factory.mktemp("tree")
    for name in ("src", "csrc"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=tree)
    run(sys.executable, "-m", "build", cwd=tree, env={"PYTHONPATH": ""})
    (wheel,), (sdist,) = tree.glob("dist/*.whl"), tree.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{tree}"}


def install(source, folder):
    run(sys.executable, "-m", "venv", folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    python = folder / "env/bin/python"
    run(python, "-m", "pip", "install", source, cwd=folder, env={"PYTHONPATH": ""})
    assert (packages / "flexreduce/py.typed").exists() and (packages / "flexreduce/_C.pyi").exists()
    assert not list(packages.glob("torch*"))
    return python


@pytest.mark.parametrize("kind", ["wheel", slow("sdist"), slow("git")])
def test_it_installs_beside_torch_and_trains(kind, sources, tmp_path):
    command = torchrun_command(install(sources[kind], tmp_path))
    script = ROOT / "examples/unchanged_ddp.py"
    output = run(*command, "-m", "flexreduce", "run", script, cwd=tmp_path, env=NOT_ACTIVATED)
    assert output.count("Trained with FlexDDP") == 2
    assert "--reduce-dtype" in run(tmp_path / "env/bin/flexreduce", "run", "-h", env=NOT_ACTIVATED)


@pytest.mark.slow
def test_eight_ranks_share_one_build_after_a_killed_one(sources, tmp_path):
    python = install(sources["wheel"], tmp_path)
    cold = {**NOT_ACTIVATED, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    # timeout kills the process group that it makes, so the compilers die too.
    subprocess.run(["timeout", "-s", "KILL", "8", python, "-m", "flexreduce", "build"], env=cold)
    assert not list(tmp_path.glob("cache/**/modules/*/*.so"))

    output = run(*torchrun_command(python, 8), "-m", "flexreduce", "doctor", cwd=tmp_path, env=cold)
    assert output.count("compiling for torch") == 1 and output.count("round ok") == 8

    run(python, "-m", "flexreduce", "build", "--into-package", cwd=tmp_path, env=cold)
    bare_node = {**NOT_ACTIVATED, "XDG_CACHE_HOME": "/proc/absent", "CXX": "absent"}
    output = run(
        *torchrun_command(python), "-m", "flexreduce", "doctor", cwd=tmp_path, env=bare_node
    )
    assert output.count("round ok") == 2 and "_build/prebuilt" in output
