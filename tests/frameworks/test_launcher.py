"""`python -m flexreduce run` and `flexreduce.patch()` on raw DDP."""

import multiprocessing
import pickle
import re
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import flexreduce
from support import cases
from support.faults import our_warnings
from support.launch import ROOT, recipe, run, shell, torchrun
from support.oracle import train
from support.ranks import run_ranks

UNCHANGED = ROOT / "examples/unchanged_ddp.py"


def test_a_script_that_native_ddp_fails_runs_unchanged():
    assert "Expected to have finished reduction" in torchrun(UNCHANGED, succeeds=False)
    output = torchrun("-m", "flexreduce", "run", UNCHANGED)
    assert output.count("Trained with FlexDDP") == 2 and "wrapped nothing" not in output
    assert re.findall("flexreduce run: .*", output) == [
        "flexreduce run: FlexDDP is on, with 2 ranks"
    ]


@pytest.mark.slow
def test_it_takes_our_options_under_accelerate_launch(tmp_path):
    source = (ROOT / "examples/with_accelerate.py").read_text()
    (script := tmp_path / "train.py").write_text(
        source.replace("with flexreduce.patch():", "if True:")
        + "print(model.reducer._options, __import__('sys').argv[1:])"
    )
    launch, _, ours = recipe("accelerate launch").partition(" -m flexreduce run ")
    launch += " --main_process_port 0"
    options = "--stall-seconds 7 --unused-rounds=0 " + ours.replace("train.py", f"{script} --s -m")
    output = shell(f"{launch} -m flexreduce run {options}", cwd=tmp_path)
    assert output.count("kept the replicas identical") == 2
    assert output.count("FlexDDP is on, with 2 ranks and reduce_dtype=torch.bfloat16") == 1
    given = "reduce_dtype=torch.bfloat16, stall_seconds=7.0, unused_rounds=0"
    assert output.count(given) == 2 == output.count("['--s', '-m']")


@pytest.mark.parametrize("flag", ["--reduce-dtype=int8", "--stall-seconds=0", "--unused-rounds=.5"])
def test_a_bad_option_is_refused_before_the_script_starts(flag):
    output = run(sys.executable, "-m", "flexreduce", "run", flag, UNCHANGED, succeeds=False)
    assert f"argument {flag.partition('=')[0]}: invalid" in output


def test_a_script_gets_its_arguments_and_is_told_if_it_wraps_nothing(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys, torch\nprint(f'{__name__} {sys.argv[1:]}')")
    output = torchrun("-m", "flexreduce", "run", script, "--help", "-m", "x")
    assert output.count("__main__ ['--help', '-m', 'x']") == 2
    assert output.count("flexreduce run wrapped nothing") == 2


def test_a_scripts_exit_status_is_kept_and_a_missing_one_is_named(tmp_path):
    (script := tmp_path / "train.py").write_text("raise SystemExit('scripted')")
    command = [sys.executable, "-m", "flexreduce", "run"]
    assert run(*command, script, succeeds=False) == "scripted\n"
    assert "no such script: absent.py" in run(*command, "absent.py", succeeds=False)


def test_a_script_may_import_patch_before_torch(tmp_path):
    (script := tmp_path / "train.py").write_text("from flexreduce import patch\nimport torch")
    assert run(sys.executable, "-m", "flexreduce", "run", script) == ""


def test_no_framework_is_imported_until_it_is_used():
    code = "from flexreduce import *; import sys; print(sorted(sys.modules))"
    modules = run(sys.executable, "-c", code)
    assert "'flexreduce.ddp'" in modules
    assert not any(f"'{name}'" in modules for name in ("lightning", "accelerate", "transformers"))


class Subclass(DistributedDataParallel):
    def describe(self):
        return "the user's own"


@pytest.mark.parametrize("native", [DistributedDataParallel, Subclass])
def test_patch_lasts_for_its_block(native):
    def body(rank, world):
        with flexreduce.patch(bucket_cap_mb=0.001):
            history = train(cases.reentrant_layerdrop, rank, world, wrap=native)[1]
            model = pickle.loads(pickle.dumps(native(cases.Net())))
        assert history[-1].last.buckets_launched > 1
        assert isinstance(model, flexreduce.FlexDDP) and isinstance(model, native)
        assert type(native(cases.Net())) is native

    run_ranks(body)


@pytest.mark.parametrize("world", [1, 2])
def test_a_patch_that_wraps_nothing_says_so_in_a_distributed_run(world):
    def body(rank, world):
        with our_warnings() as texts:
            with flexreduce.patch():
                cases.Net()
            with flexreduce.patch():
                cases.Net()(cases.batch()).sum().backward()
            with flexreduce.patch(), torch.no_grad():  # An evaluation needs no wrapper.
                cases.Net()(cases.batch())
        assert not torch.nn.modules.module._global_forward_pre_hooks
        return sum("wrapped nothing" in text for text in texts)

    assert run_ranks(body, world) == [2 * (world - 1)] * world


def test_an_inner_patch_keeps_the_options_of_an_outer_one():
    def body(rank, world):
        with flexreduce.patch(reduce_dtype="bfloat16", unused_rounds=1):
            with flexreduce.patch(unused_rounds=2):
                inner = DistributedDataParallel(cases.Net())
            outer = DistributedDataParallel(cases.Net())
        with flexreduce.patch():
            later = DistributedDataParallel(cases.Net())
        options = [model.reducer._options for model in (inner, outer, later)]
        return [(each.reduce_dtype, each.unused_rounds) for each in options]

    assert run_ranks(body, 1) == [[(torch.bfloat16, 2), (torch.bfloat16, 1), (None, 100)]]


def test_a_process_that_is_made_after_the_block_is_not_patched():
    with flexreduce.patch():
        inside = multiprocessing.get_context("spawn").Process()
    after = multiprocessing.get_context("spawn").Process()
    assert inside._config["flexreduce_patch"] and not after._config["flexreduce_patch"]
