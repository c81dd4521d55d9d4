"""The running torch, the C++ compiler, and the flags that suit them."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import BuildError

OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 16)  # That has been tested. A newer one must pass `_self_check`.
TORCH_ROOT = Path(torch.__file__).parent


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def output_of(*command: str) -> str | None:
    """What a tool prints, or None if it is missing or broken."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout + done.stderr if done.returncode == 0 else None


def torch_release() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def check_supported() -> None:
    if sys.platform != "linux":
        raise BuildError("flexreduce runs on Linux only: use DistributedDataParallel here.")
    if not torch.distributed.is_available():
        raise BuildError("flexreduce needs torch.distributed: install a torch built with it.")
    if torch_release() < OLDEST_TORCH:
        raise refusal("it needs parts of torch that are newer.")


def is_torch_untested() -> bool:
    return torch_release() > NEWEST_TORCH


def refusal(reason: str) -> BuildError:
    (major, oldest), (_, newest) = OLDEST_TORCH, NEWEST_TORCH
    return BuildError(
        f"flexreduce is tested on torch {major}.{oldest} to {major}.{newest}, not "
        f'{torch.__version__}: run pip install "torch>={major}.{oldest},<{major}.{newest + 1}", '
        f"or use a flexreduce made for this torch. This one cannot run on it, because {reason}"
    )


def abi() -> tuple[object, ...]:
    """All that a binary depends on in this process. No path, so that environments share builds."""
    return (
        str(torch.__version__),
        torch.version.git_version,
        torch.version.cuda,
        torch.compiled_with_cxx11_abi(),
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.libc_ver(),
    )


def find_compiler() -> Compiler | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        path = shutil.which(program)
        version = output_of(path, *arguments, "--version") if path else None
        if path and version:
            return Compiler((os.path.abspath(path), *arguments), version.splitlines()[0])
    return None


def require_compiler() -> Compiler:
    if compiler := find_compiler():
        return compiler
    tried = f" (CXX={os.environ['CXX']} does not run)" if os.environ.get("CXX") else ""
    raise BuildError(
        f"flexreduce found no C++ compiler{tried}: install g++, point CXX at one, or run "
        "`python -m flexreduce build` on a machine that has one and shares this cache."
    )


def warnings_are_errors() -> bool:
    return os.environ.get("FLEXREDUCE_WERROR") == "1"


def user_flags() -> list[str]:
    return shlex.split(os.environ.get("FLEXREDUCE_CXXFLAGS", ""))


def language_flags() -> list[str]:
    return [
        "-std=c++20" if torch_release() >= (2, 12) else "-std=c++17",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-DNDEBUG",  # As torch's own build has it: RecordFunction's layout depends on it.
        "-DUSE_DISTRIBUTED",
        "-DUSE_C10D_GLOO",
    ]


def code_flags() -> list[str]:
    # No fused multiply-add and no -march: every rank must round alike, whatever its CPU.
    return ["-fPIC", "-pthread", "-ffp-contract=off", "-fvisibility=hidden"]


def system_includes() -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise BuildError(
            f"flexreduce needs Python.h, which is not in {python}: install Python's headers "
            "(python3-dev on Debian and Ubuntu, python3-devel on Fedora)."
        )
    return [TORCH_ROOT / "include", TORCH_ROOT / "include/torch/csrc/api/include", python]
