"""Builds a copy in which any one wait can be switched off, and expects a race without each."""

import os
import re
import shutil
import sys

import pytest

from emulator.counters import needs_emulator
from gpu.devices import TWO_RANKS, on_devices
from streams import scenarios
from support.launch import ROOT, run

CALLS = (
    r"streams_\.(?!callers_on)\w+"  # That method only looks a stream up.
    r"|Streams::(protect|follow_recorded)|BucketStorage::note_recorded_stream"
)
WAIT = re.compile(rf"({CALLS}|work\.wait|event\.block|future->waitAndThrow)\([^;{{\n]*\)(?=;)")


def make_switchable(tree):
    sites = []
    for path in sorted(tree.glob("csrc/*/*.*")):

        def switch(found, name=path.name):
            sites.append(f"{name}:{found.string.count(chr(10), 0, found.start()) + 1}")
            is_off = f'std::string_view(std::getenv("WITHOUT")) == "{sites[-1]}"'
            return f"({is_off} ? void() : void({found[0]}))"

        path.write_text(WAIT.sub(switch, path.read_text()))
    return sites


@needs_emulator
@pytest.mark.slow
def test_removing_any_one_wait_fails_a_scenario(tmp_path):
    for folder in ("src", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    sites = make_switchable(tmp_path)
    assert len(sites) >= 13
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "src", ROOT / "tests", ROOT])),
        "EMULATOR_FAULTS": os.devnull,
    }
    run(sys.executable, "-m", "flexreduce", "build", env=environment)
    output = run(sys.executable, __file__, "none", *sites, env=environment, deadline=500)
    assert re.findall(r"^(\S+) is not missed$", output, re.MULTILINE) == ["none"], output


def run_every_scenario(rank, world):
    for scenario in scenarios.ALL:
        scenario(rank, world)


if __name__ == "__main__":
    for site in sys.argv[1:]:
        try:
            on_devices(run_every_scenario, TWO_RANKS, {"WITHOUT": site})
            print(site, "is not missed")
        except AssertionError as error:
            if "the emulator reported a fault" not in str(error):
                raise
            print(site, "is missed in", re.findall(r"scenarios.py.* in (\w+)", str(error))[0])
