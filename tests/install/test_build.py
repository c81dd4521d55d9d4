"""What the first use does when something is missing, without compiling anything."""

import sys

import pytest
import torch

from flexreduce import _build
from flexreduce._build import BuildError, cache, cuda
from support.launch import run, torchrun


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_missing_compiler_gets_one_sentence(cold):
    output = run(sys.executable, "-m", "flexreduce", "build", env={"CXX": "absent"}, succeeds=False)
    (line,) = output.splitlines()
    assert "no C++ compiler" in line and "install g++" in line


@pytest.mark.parametrize("version", ["2.10.0", "2.15.0", "3.0.0"])
def test_an_unsupported_torch_names_the_cure(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(BuildError, match=f'not {version}: run pip install "torch>=2.11,<2.15"'):
        _build.build()


def test_an_upgraded_torch_does_not_get_the_old_build(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    assert _build.build().exists()
    monkeypatch.setattr(torch, "__version__", torch.__version__ + ".post1")
    with pytest.raises(BuildError, match=r"no C\+\+ compiler"):
        _build.build()


def test_a_read_only_home_builds_in_a_private_temporary_folder(cold, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/absent")
    assert cache.writable_cache().parent == tmp_path
    cache.writable_cache().chmod(0o777)
    with pytest.raises(BuildError, match="set XDG_CACHE_HOME"):
        cache.writable_cache()


def test_a_failed_build_leaves_nothing_in_the_way(tmp_path):
    def fail_halfway(draft):
        draft.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.produce(tmp_path / "built", fail_halfway)
    whole = cache.produce(tmp_path / "built", lambda draft: draft.write_text("whole"))
    assert whole.read_text() == "whole"


def test_the_toolkit_is_found_behind_a_wrapper_script(monkeypatch, tmp_path):
    for name in ("toolkit/include/cuda_runtime.h", "toolkit/lib64/libcudart.so.13", "bin/nvcc"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    replies = f"echo 'release 13.0, V13.0.88'; echo '#$ TOP={tmp_path}/toolkit'"
    (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\n{replies}\n")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert cuda.find_toolkit().include == tmp_path / "toolkit/include"


def test_doctor_checks_a_round_on_every_rank():
    output = torchrun("-m", "flexreduce", "doctor")
    assert output.count("round ok") == 2
    assert all(f"\n{label} " in output for label in ("torch", "compiler", "CUDA", "cache"))
