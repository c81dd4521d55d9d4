"""Builds a copy in which any one wait can be switched off, and expects a race without each."""

import os
import re
import shutil
import sys

from support.launch import ROOT, run

CALLS = r"streams_\.\w+|Streams::(protect|follow_recorded)|lender->flat\(\)\.record_stream"
WAIT = re.compile(rf"({CALLS}|work\.wait|future->waitAndThrow)\([^;{{\n]*\)(?=;)")


def make_switchable(tree):
    sites = []
    for path in sorted(tree.glob("csrc/*/*.*")):

        def switch(found, name=path.name):
            sites.append(f"{name}:{found.string.count(chr(10), 0, found.start()) + 1}")
            is_off = f'std::string_view(std::getenv("WITHOUT")) == "{sites[-1]}"'
            return f"({is_off} ? void() : void({found[0]}))"

        path.write_text(WAIT.sub(switch, path.read_text()))
    return sites


def test_removing_any_one_wait_fails_a_scenario(tmp_path):
    for folder in ("src", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    sites = make_switchable(tmp_path)
    assert len(sites) >= 13
    search_path = os.pathsep.join([str(tmp_path / "src"), str(ROOT / "tests")])
    output = run(sys.executable, __file__, "none", *sites, env={"PYTHONPATH": search_path})
    assert re.findall(r"^(\S+) is not missed$", output, re.MULTILINE) == ["none"], output


def first_race():
    from streams import scenarios
    from support.ranks import run_ranks

    for scenario in scenarios.ALL:
        try:
            run_ranks(scenario, timeout=200, deadline=200)
        except AssertionError as error:
            if "RACE" not in str(error):
                raise
            return scenario.__name__
    return None


if __name__ == "__main__":
    import conftest  # noqa: F401  It loads, before any fork, what every rank needs.

    for os.environ["WITHOUT"] in sys.argv[1:]:
        failed = first_race()
        print(os.environ["WITHOUT"], f"is missed in {failed}" if failed else "is not missed")
