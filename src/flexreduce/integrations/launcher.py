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
from typing import Any, NoReturn

from flexreduce._cluster import launched_size
from flexreduce._torch.patches import Patch
from flexreduce.integrations import patching

_STARTUP_FOLDER = Path(__file__).parent / "_startup"
_LAUNCHED_PID = "_FLEXREDUCE_LAUNCHED_PID"
_REDUCE_DTYPE = "_FLEXREDUCE_REDUCE_DTYPE"
_seen: set[str | None] = set()  # What this process has wrapped or sharded a model with.


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


# argparse says "invalid NAME value".
_positive.__name__, _count.__name__ = "positive", "whole number"


def _parse(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns Python's arguments for the user's program, and our options as variables."""
    parser = argparse.ArgumentParser(
        prog="flexreduce run",
        usage="%(prog)s [OPTIONS] [-m] script [ARGS ...]",
        description="Run a script with flexreduce in place of DDP and of FSDP2's fully_shard.",
        allow_abbrev=False,  # The script's own options must not be taken for ours.
    )
    parser.add_argument(
        "--reduce-dtype",
        choices=["bfloat16", "float16", "float32", "float64"],
        help="the type in which FlexDDP's gradients travel (default: their own)",
    )
    parser.add_argument(
        "--stall-seconds",
        type=_positive,
        metavar="N",
        help="how long a rank waits before it logs who is missing (default: 60)",
    )
    parser.add_argument(
        "--unused-rounds",
        type=_count,
        metavar="N",
        help="after how many synchronising backwards to warn of unused parameters, or 0 for never "
        "(default: 100)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument(
        "script", nargs=argparse.PARSER, help="the script; all that follows it is passed on to it"
    )
    parsed = parser.parse_args(argv)
    program = parsed.script
    if not parsed.is_module and not os.path.exists(program[0]):
        parser.error(f"no such script: {program[0]}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the patch cannot be applied under python -E, -I or -S: drop that option")
    options = {
        _REDUCE_DTYPE: parsed.reduce_dtype,
        "FLEXREDUCE_STALL_SECONDS": parsed.stall_seconds,
        "FLEXREDUCE_UNUSED_ROUNDS": parsed.unused_rounds,
    }
    variables = {name: str(value) for name, value in options.items() if value is not None}
    return [*(["-m"] if parsed.is_module else []), *program], variables


def _interpreter_options() -> list[str]:
    """What stood between ``python`` and ``-m flexreduce``, such as torchrun's ``-u``."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    return options[:-1] if options[-1:] == ["-m"] else []


def main(argv: Sequence[str]) -> NoReturn:
    """Replace this process by the script that ``argv``, the words after ``run``, names."""
    program, variables = _parse(argv)
    command = [sys.executable, *_interpreter_options(), *program]
    search_path = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    additions = {"PYTHONPATH": os.pathsep.join(search_path), _LAUNCHED_PID: str(os.getpid())}
    os.execve(sys.executable, command, {**os.environ, **variables, **additions})


def _confirm(name: str | None, reduce_dtype: Any) -> None:
    """One rank says so, once."""
    import torch.distributed as dist

    if name and name not in _seen and dist.is_initialized() and dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} rank{'s' * (dist.get_world_size() > 1)}"
        details = f" and reduce_dtype={reduce_dtype}" if reduce_dtype else ""
        print(f"flexreduce run: {name} is on, with {ranks}{details}", file=sys.stderr, flush=True)
    _seen.add(name)


def _say_if_unused() -> None:
    import torch.distributed as dist

    # Data loaders and compile workers inherit WORLD_SIZE, but are no ranks.
    was_launched = os.environ.get(_LAUNCHED_PID) == str(os.getpid())
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    is_a_rank = has_peers or (was_launched and launched_size() > 1)
    has_crashed = hasattr(sys, "last_value")
    if is_a_rank and not _seen and not has_crashed:
        print(
            f"flexreduce run wrapped nothing: {sys.argv[0]} built no DistributedDataParallel "
            "and sharded no module, so flexreduce was not on.",
            file=sys.stderr,
        )


def patch_for_good(names: Sequence[str]) -> None:
    """``_startup`` calls this as soon as torch has defined what these patches replace."""
    patches = [Patch[name] for name in names]
    patching.apply_patches(patches, _confirm)
    if Patch.DDP_CONSTRUCTOR in patches:  # It comes first, with `import torch`.
        if dtype := os.environ.get(_REDUCE_DTYPE):
            patching.OPTIONS.maps.append({"reduce_dtype": dtype})
        atexit.register(_say_if_unused)
