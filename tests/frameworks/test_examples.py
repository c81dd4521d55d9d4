import re
from string import ascii_lowercase

import pytest
import transformers

from support import frameworks
from support.launch import ROOT, torchrun
from support.marks import slow

EXAMPLES = ROOT / "examples"
FIRST, *OTHERS = sorted(EXAMPLES.glob("with_*.py"), reverse=True)


@pytest.mark.parametrize("script", [FIRST, *map(slow, OTHERS)], ids=lambda path: path.stem)
def test_a_frameworks_example_trains(script, tmp_path):
    assert torchrun(script, cwd=tmp_path).count("kept the replicas identical") == 2


@pytest.mark.slow
def test_run_reaches_lightning_which_binds_ddp_at_import(tmp_path):
    source = (EXAMPLES / "with_lightning.py").read_text()
    (script := tmp_path / "native.py").write_text(source.replace("FlexDDPStrategy()", '"ddp"'))
    output = torchrun("-m", "flexreduce", "run", script, cwd=tmp_path)
    assert output.count("kept the replicas identical") == 2


@pytest.fixture
def tiny_gpt2(tmp_path):
    for part in frameworks.tiny_gpt2():
        part.save_pretrained(tmp_path)
    return [EXAMPLES / "finetune.py", "--model", tmp_path, "--steps", 12, "--lr", 0.01]


def test_the_demo_learns(tiny_gpt2):
    output = torchrun(*tiny_gpt2, "--layer-drop", 0.5)
    loss, replicas, skipped, _ = output.split("Held-out loss: ")[1].splitlines()
    before, _, after = loss.split()
    assert float(after) < float(before) - 0.5 and "The replicas are identical" in replicas
    assert 2 < float(re.fullmatch(r"Skipped .* \((.*)%\).*", skipped)[1]) < 40


@pytest.mark.slow
def test_the_sharded_example_learns(tmp_path):
    letters = ["[PAD]", "[UNK]", *ascii_lowercase, *(f"##{letter}" for letter in ascii_lowercase)]
    transformers.DistilBertTokenizer(dict(zip(letters, range(99), strict=False))).save_pretrained(
        tmp_path
    )
    config = transformers.DistilBertConfig(
        vocab_size=60, dim=16, hidden_dim=16, n_heads=2, n_layers=5
    )
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--steps", 30, "--lr", 0.01, "--layer-drop", 0.4]
    output = torchrun(EXAMPLES / "finetune_sharded.py", *options)
    before, after = re.search(r"Held-out loss: (.*) -> (.*)", output).groups()
    assert float(after) < float(before) and "has stepped: [2, 3]" in output


@pytest.mark.slow
def test_the_demo_shows_native_ddps_error(tiny_gpt2):
    output = torchrun(*tiny_gpt2, "--wrapper", "ddp", succeeds=False)
    assert "Expected to mark a variable ready only once" in output


@pytest.mark.slow
def test_the_experts_learn_alike_when_replicated_and_when_sharded():
    pattern = r"Held-out loss: (.*) -> (.*)\n.*: (.*)%"
    outputs = [
        torchrun(
            EXAMPLES / "experts.py", "--steps", 20, "--rows", 1, "--experts", 32, *more, ranks=4
        )
        for more in ([], ["--sharded"])
    ]
    replicated, sharded = ([*map(float, re.search(pattern, each).groups())] for each in outputs)
    before, after, idle = replicated
    assert after < before - 1 and idle > 0 and sharded == pytest.approx(replicated, rel=0.02)


@pytest.mark.parametrize("options", [slow([]), slow(["--sharded"])], ids=str)
def test_under_a_token_budget_the_weights_are_those_of_one_process(tiny_gpt2, options):
    output = torchrun(EXAMPLES / "token_budget.py", *tiny_gpt2[1:], *options)
    assert float(re.search(r"one process by (\S+)", output)[1]) < 1e-3
    assert re.search(r"in \[(\d), (?!\1)\d\] micro-batches", output)
