"""What the first use does when something is missing or goes wrong, on sources of a few lines."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flexreduce import _build
from flexreduce._build import BuildError, cache
from support.launch import run, torchrun


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_missing_compiler_gets_one_sentence(cold):
    output = run(sys.executable, "-m", "flexreduce", "build", env={"CXX": "absent"}, succeeds=False)
    (line,) = output.splitlines()
    assert "no C++ compiler" in line and "install g++" in line


def test_a_torch_that_is_too_old_names_the_cure(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    with pytest.raises(BuildError, match=r'not 2.10.0: run pip install "torch>=2.11,<2.17"'):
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


@pytest.fixture
def sources(cold, tmp_path):
    (root := tmp_path / "a $ and spaces" / "csrc").mkdir(parents=True)
    (root / "answer.h").write_text("constexpr int kAnswer = 1;\n")
    (root / "bindings.cpp").write_text(
        '#include "answer.h"\n'
        'extern "C" __attribute__((visibility("default"))) int answer() { return kAnswer; }\n'
    )
    (root / "other.cpp").write_text("int other() { return 0; }\n")
    return root


def answer_of(built):
    return ctypes.CDLL(built).answer()


def test_an_edited_header_is_compiled(sources):
    assert answer_of(_build.build(sources)) == 1
    (sources / "answer.h").write_text("constexpr int kAnswer = 2;\n")
    assert answer_of(_build.build(sources)) == 2


def test_a_compilers_error_is_shown_and_leaves_no_files(sources, tmp_path):
    (sources / "other.cpp").write_text("int other() { return undeclared; }\n")
    with pytest.raises(BuildError, match=r"other\.cpp.*undeclared"):
        _build.build(sources)
    assert {path.suffix for path in tmp_path.glob("home/**/*") if path.is_file()} == {".lock"}


def test_nodes_whose_locks_are_their_own_leave_each_others_builds_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.fcntl, "flock", lambda *_: None)
    started, finished = threading.Event(), threading.Event()

    def slowly(draft):
        draft.write_text("slow")
        started.set()
        assert finished.wait(60)
        assert draft.read_text() == "slow"

    with ThreadPoolExecutor(1) as other_node:
        slow = other_node.submit(cache.produce, tmp_path / "built", slowly)
        assert started.wait(60)
        cache.produce(tmp_path / "built", lambda draft: draft.write_text("quick"))
        finished.set()
        assert slow.result().read_text() == "quick"


def test_what_a_killed_build_left_is_removed_once_it_is_old(tmp_path):
    for name in ("old", "recent"):
        (tmp_path / f".scratch-{name}").mkdir()
    os.utime(tmp_path / ".scratch-old", (0, 0))
    cache.produce(tmp_path / "built", lambda draft: draft.touch())
    assert [path.name for path in tmp_path.glob(".scratch-*")] == [".scratch-recent"]


def test_doctor_checks_a_round_on_every_rank():
    output = torchrun("-m", "flexreduce", "doctor")
    assert output.count("round ok") == 2
    assert all(f"\n{label} " in output for label in ("torch", "compiler", "CUDA", "cache"))
