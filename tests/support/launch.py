"""Run programs the way users do, in fresh processes that end by themselves."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests", "."))


def environment_with(env=None):
    return {**os.environ, "PYTHONPATH": SEARCH_PATH, **(env or {})}


def run(*command, env=None, cwd=None, succeeds=True, deadline=280):
    """Returns all that the command printed. `succeeds=None` accepts any exit status."""
    process = subprocess.Popen(
        list(map(str, command)),
        env=environment_with(env),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=deadline)[0]
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # So that torchrun ends its ranks too.
        raise AssertionError(f"it hung:\n{process.communicate(timeout=60)[0]}") from None
    except KeyboardInterrupt:  # It is in a session of its own, so the signal has not reached it.
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert succeeds in (None, process.returncode == 0), output
    return output


def recipe(start):
    """The one shell command in the manual that begins so."""
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md")).replace("\\\n", "")
    (command,) = re.findall(rf"^{re.escape(start)}.*", text, re.MULTILINE)
    return command


def shell(command, env=None, **how):
    """As in an activated environment."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return run("bash", "-c", command, env={"PATH": path, **(env or {})}, **how)


def torchrun_command(python=sys.executable, ranks=2):
    launcher = [python, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]


def torchrun(*arguments, ranks=2, **how):
    return run(*torchrun_command(ranks=ranks), *arguments, **how)


def can_run(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False
