"""A torch that is newer than any that has been tested is tried, and refused only for a reason."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from packaging.requirements import Requirement

from flexreduce import FlexDDP, _build, _self_check
from flexreduce._build import BuildError, toolchain
from support import cases
from support.faults import our_warnings
from support.launch import ROOT
from support.oracle import Subject
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(toolchain, "NEWEST_TORCH", (2, 10))
    monkeypatch.delenv("FLEXREDUCE_ALLOW_UNTESTED_TORCH", raising=False)


def test_it_trains_after_one_warning_and_leaves_the_seed_and_modes_alone():
    def body(rank, world):
        module, state = cases.Net(), torch.get_rng_state()
        with our_warnings() as texts:
            with torch.no_grad(), torch.autocast("cpu"):
                FlexDDP(module)
            assert torch.equal(state, torch.get_rng_state())
            Subject(rank, world).check_steps(4, cases.reentrant_layerdrop.step)
        return texts

    (text,), nothing = run_ranks(body)
    assert f"not been tested on torch {torch.__version__}. It passed" in text and not nothing


def test_the_override_hides_the_warning():
    def body(rank, world):
        os.environ["FLEXREDUCE_ALLOW_UNTESTED_TORCH"] = "1"
        with our_warnings() as texts:
            Subject(rank, world).check_steps()
        return texts

    assert run_ranks(body) == [[], []]


def replace_inner_backwards(replacement):
    """Calls `replacement(run, roots)` for each backward that starts inside another."""
    backward = torch.autograd.backward

    def choose(*arguments, **keywords):
        if torch._C._current_graph_task_id() == -1:
            return backward(*arguments, **keywords)
        return replacement(lambda: backward(*arguments, **keywords), *arguments[:1])

    torch.autograd.backward = choose


def accumulate_without_hooks(loss, *_, **__):
    leaves, pending = [], [loss.grad_fn]
    while pending:
        node = pending.pop()
        leaves += [node.variable] if hasattr(node, "variable") else []
        pending += [following for following, _ in node.next_functions if following]
    for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves), strict=True):
        leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)


def skip_all_hooks():
    torch.autograd.backward = accumulate_without_hooks


def run_inner_backwards_on_new_threads():
    replace_inner_backwards(lambda run, _: ThreadPoolExecutor(1).submit(run).result())


def skip_hooks_in_inner_backwards():
    replace_inner_backwards(
        lambda run, loss: accumulate_without_hooks(loss) if torch.is_tensor(loss) else run()
    )


def make_grad_a_full_backward():
    torch.autograd.grad = lambda output, inputs: output.backward()


def hang_after_a_failure():
    """As the caller would if the engine kept a failed backward's callbacks."""
    backward = torch.autograd.backward

    def hanging(*arguments, **keywords):
        try:
            backward(*arguments, **keywords)
        except ZeroDivisionError:
            threading.Event().wait()

    torch.autograd.backward, _self_check._PATIENCE_SECONDS = hanging, 5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (skip_all_hooks, "final callback"),
        (run_inner_backwards_on_new_threads, "inner backward"),
        (skip_hooks_in_inner_backwards, "accumulator's hooks"),
        (make_grad_a_full_backward, "autograd.grad"),
        (hang_after_a_failure, "drops its callbacks"),
    ],
)
def test_an_engine_that_has_changed_is_refused_with_the_reason(change, reason):
    def body(rank, world):
        change()
        with pytest.raises(BuildError, match=f"pip install.*{reason}"):
            FlexDDP(cases.Net())
        os.environ["FLEXREDUCE_ALLOW_UNTESTED_TORCH"] = "1"
        with pytest.warns(RuntimeWarning, match=f"FAILED the self-check.*{reason}"):
            FlexDDP(cases.Net())

    run_ranks(body, world=1)


def test_the_self_check_passes_on_this_torch():
    assert run_ranks(lambda *_: _self_check.find_broken_fact(), world=1) == [None]


def test_a_failed_compile_names_the_tested_versions(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "bindings.cpp").write_text("#error a header has moved\n")
    with pytest.raises(BuildError, match=r'(?s)pip install "torch>=2.11,<.*a header has moved'):
        _build.build(tmp_path)


@pytest.mark.parametrize(
    ("version", "is_kept"),
    [("2.11.0a0+eb65b36914.nv26.02", True), ("2.17.0.dev20270101", True), ("2.10.1", False)],
)
def test_pip_keeps_a_containers_torch(version, is_kept):
    (line,) = [
        line for line in (ROOT / "pyproject.toml").read_text().splitlines() if '"torch>=' in line
    ]
    requirement = Requirement(next(part for part in line.split('"') if part.startswith("torch")))
    assert requirement.specifier.contains(version, prereleases=True) == is_kept
