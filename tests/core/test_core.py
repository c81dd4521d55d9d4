"""Builds the C++ tests beside this file under each sanitizer, and runs them."""

import re
from pathlib import Path

import pytest

from support.build import build_program
from support.launch import can_run, run
from support.marks import slow

pytestmark = pytest.mark.sanitizers

PARTS = {
    "rounds": ["schedule/*.cpp", "host/socket_channel.cpp", "host/link.cpp"],
    "round_states": ["schedule/*.cpp"],
    "shared_sums": ["kernels/cpu/*.cpp", "transport/shared_sum.cpp", "transport/arena.cpp"],
}
# Older sanitizers cannot lay out their shadow memory under a new kernel's address randomisation.
FIXED_ADDRESSES = ["setarch", "-R"] if can_run("setarch", "-R", "true") else []


@pytest.mark.parametrize(
    ("name", "sanitizers"),
    [
        slow("rounds", "address,undefined"),  # The whole extension is run under these too.
        ("round_states", "address,undefined"),
        ("shared_sums", "address,undefined"),
        ("rounds", "thread"),
        ("shared_sums", "thread"),
    ],
)
def test_the_core_passes_under_sanitizers(name, sanitizers):
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g1"]
    if name == "shared_sums":
        flags.append("-Wl,--wrap=mmap,--wrap=munmap")
    program = build_program(Path(__file__).with_name(f"{name}.cpp"), PARTS[name], flags)
    assert re.fullmatch(r"[1-9]\d* runs passed\n", run(*FIXED_ADDRESSES, program))
