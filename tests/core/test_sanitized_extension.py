"""Builds the whole extension under ASan and UBSan, and trains with it.

torch itself is not instrumented, so freed memory is overwritten to make its reads of that fail too.
"""

import re
import sys

import pytest

from flexreduce._build import toolchain
from support.launch import ROOT, run

pytestmark = pytest.mark.sanitizers

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O0"
TESTS = "tests/combinations/test_nested_backwards.py tests/combinations/test_failures.py"


def sanitized():
    compiler = toolchain.require_compiler().command
    libraries = [
        run(*compiler, f"-print-file-name={name}").strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "FLEXREDUCE_CXXFLAGS": FLAGS,
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:max_free_fill_size=4096",  # Python leaks by design.
    }


@pytest.mark.slow
def test_the_extension_is_clean_under_sanitizers():
    python = [sys.executable, "-m"]
    built = run(*python, "flexreduce", "build", env={"FLEXREDUCE_CXXFLAGS": FLAGS}, deadline=500)
    with open(built.splitlines()[-1], "rb") as extension:
        assert b"__asan_report_load8" in extension.read()
    tests = run(*python, "pytest", "-q", *TESTS.split(), env=sanitized(), cwd=ROOT)
    assert re.search(r"^\d+ passed", tests, re.MULTILINE), tests
    assert "'jobs passed': 6" in run(*python, "jobs.check", 0, 6, env=sanitized())
