"""`python -m flexreduce run` and `flexreduce.patch()` on raw DDP."""

import pickle
import sys

import pytest
from torch.nn.parallel import DistributedDataParallel

import flexreduce
from support import cases
from support.faults import our_warnings
from support.launch import ROOT, run, torchrun
from support.oracle import train
from support.ranks import run_ranks

UNCHANGED = ROOT / "examples/unchanged_ddp.py"


def test_a_script_that_native_ddp_fails_runs_unchanged():
    assert "Expected to have finished reduction" in torchrun(UNCHANGED, succeeds=False)
    output = torchrun("-m", "flexreduce", "run", UNCHANGED)
    assert output.count("Trained with FlexDDP") == 2 and "wrapped nothing" not in output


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
        with our_warnings() as texts, flexreduce.patch():
            cases.Net()
        return sum("wrapped nothing" in text for text in texts)

    assert run_ranks(body, world) == [world - 1] * world
