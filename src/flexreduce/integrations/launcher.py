"""``python -m flexreduce run``: run an unchanged script on FlexDDP.

The process becomes a plain ``python SCRIPT ARGS`` with ``_startup`` on its PYTHONPATH. So the
script sees nothing unusual, may still set variables before it imports torch, and passes the
patch on to ranks that it starts itself, as Lightning and ``torch.multiprocessing.spawn`` do.
"""

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from flexreduce.integrations.sharding_patch import ShardingPatch

_STARTUP_FOLDER = Path(__file__).parent / "_startup"
_LAUNCHED_PID = "_FLEXREDUCE_LAUNCHED_PID"
_sharding_patches: list["ShardingPatch"] = []


def _parse(argv: Sequence[str]) -> list[str]:
    """Python's arguments for the user's program."""
    parser = argparse.ArgumentParser(
        prog="python -m flexreduce run",
        usage="%(prog)s [-h] [-m] script [ARGS ...]",
        description="Run a script with flexreduce in place of DDP and of FSDP2's fully_shard.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("script", help="the script; all that follows it is passed on to it")
    ours = next((i + 1 for i, word in enumerate(argv) if not word.startswith("-")), len(argv))
    parsed = parser.parse_args(argv[:ours])
    if not parsed.is_module and not os.path.exists(parsed.script):
        parser.error(f"no such script: {parsed.script}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the patch cannot be applied under python -E, -I or -S: drop that option")
    return [*(["-m"] if parsed.is_module else []), parsed.script, *argv[ours:]]


def _interpreter_options() -> list[str]:
    """What stood between ``python`` and ``-m flexreduce``, such as torchrun's ``-u``."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    return options[:-1] if options[-1:] == ["-m"] else []


def main(argv: Sequence[str]) -> NoReturn:
    """Replace this process by the script that ``argv``, the words after ``run``, names."""
    command = [sys.executable, *_interpreter_options(), *_parse(argv)]
    search_path = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    additions = {"PYTHONPATH": os.pathsep.join(search_path), _LAUNCHED_PID: str(os.getpid())}
    os.execve(sys.executable, command, {**os.environ, **additions})


def patch_sharding() -> None:
    """Patch FSDP for good. ``_startup`` calls this as soon as torch has imported it."""
    from flexreduce.integrations.sharding_patch import ShardingPatch

    _sharding_patches.append(ShardingPatch())


def patch_ddp() -> None:
    """Patch DDP for good. ``_startup`` calls this as soon as torch has defined the class."""
    from flexreduce.integrations.patching import ConstructorPatch, group_size, launched_size

    constructor = ConstructorPatch()

    @atexit.register
    def say_if_unused() -> None:
        # Data loaders and compile workers inherit WORLD_SIZE, but are no ranks.
        was_launched = os.environ.get(_LAUNCHED_PID) == str(os.getpid())
        is_a_rank = group_size() > 1 or (was_launched and launched_size() > 1)
        has_crashed = hasattr(sys, "last_value")
        was_used = constructor.has_wrapped or any(p.has_seen_fsdp for p in _sharding_patches)
        if is_a_rank and not was_used and not has_crashed:
            print(
                f"flexreduce run wrapped nothing: {sys.argv[0]} built no DistributedDataParallel "
                "and sharded no module, so flexreduce was not on.",
                file=sys.stderr,
            )
