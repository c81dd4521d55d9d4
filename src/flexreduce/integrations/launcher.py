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

_STARTUP_FOLDER = Path(__file__).parent / "_startup"
_LAUNCHED_PID = "_FLEXREDUCE_LAUNCHED_PID"
_REDUCE_DTYPE = "_FLEXREDUCE_REDUCE_DTYPE"
_seen: set[str] = set()  # What this process has wrapped or sharded a model with.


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


def _confirm(name: str, details: str = "") -> None:
    """One rank says so, once."""
    import torch.distributed as dist

    if name not in _seen and dist.is_initialized() and dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} rank{'s' * (dist.get_world_size() > 1)}"
        print(f"flexreduce run: {name} is on, with {ranks}{details}", file=sys.stderr, flush=True)
    _seen.add(name)


def _confirm_wrapper(wrapper: Any) -> None:
    dtype = wrapper._flex_options["reduce_dtype"]
    _confirm("FlexDDP", f" and reduce_dtype={dtype}" if dtype else "")


def _confirm_sharding(is_ours: bool) -> None:
    if is_ours:
        _confirm("flexreduce.fully_shard")
    else:  # The patch has warned that it cannot serve this model.
        _seen.add("torch's FSDP")


def patch_sharding() -> None:
    """Patch FSDP for good. ``_startup`` calls this as soon as torch has imported it."""
    from flexreduce.integrations.sharding_patch import IN_FSDP, ShardingPatch

    ShardingPatch(_confirm_sharding, IN_FSDP)


def patch_replicate_with_fsdp() -> None:
    from flexreduce.integrations.sharding_patch import IN_REPLICATE, ShardingPatch

    ShardingPatch(_confirm_sharding, IN_REPLICATE)


def patch_replicate() -> None:
    from flexreduce.integrations import patching

    patching.patch_replicate()


def patch_ddp() -> None:
    """Patch DDP for good. ``_startup`` calls this as soon as torch has defined the class."""
    import torch.distributed as dist

    from flexreduce.integrations.patching import ConstructorPatch

    dtype = os.environ.get(_REDUCE_DTYPE)
    ConstructorPatch({"reduce_dtype": dtype} if dtype else {}, _confirm_wrapper)

    @atexit.register
    def say_if_unused() -> None:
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
