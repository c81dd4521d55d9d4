import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.launch import environment_with

pytestmark = pytest.mark.torch_internals

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the list has tests that came with 2.13")
def test_torchs_own_behavioural_tests_pass():
    done = subprocess.run(
        [sys.executable, HERE / "upstream.py", "-v", "--only", f"@{HERE / 'behavioural.txt'}"],
        env=environment_with({"DDP_CLASS": "flexreduce:FlexDDP"}),
        capture_output=True,
        text=True,
    )
    assert "55/55 upstream tests pass" in done.stdout, done.stdout + done.stderr
