"""Whether to build the CUDA kernels, with which toolkit, and for which architectures."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import BuildError
from .toolchain import TORCH_ROOT, output_of


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str
    include: Path
    runtime: Path


def named_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, with "8.0;9.0+PTX" as ["80", "90"]."""
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    matches = [re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", name) for name in names]
    # torch also takes family names, such as "Ampere". Its own list covers those.
    return [match[1] + match[2] for match in matches if match] if all(matches) else []


def is_wanted() -> bool:
    if torch.version.cuda is None:
        return False
    # device_count asks NVML, so CUDA stays uninitialised and a later fork stays safe.
    return bool(os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()) or torch.cuda.device_count() > 0


def _candidates() -> Iterator[str]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield os.path.abspath(f"{home}/bin/nvcc")
            return  # The user's choice is final.
    if on_path := shutil.which("nvcc"):
        yield os.path.realpath(on_path)
    yield "/usr/local/cuda/bin/nvcc"
    yield from map(str, sorted(Path("/usr/local").glob("cuda-*/bin/nvcc"), reverse=True))
    yield from map(str, TORCH_ROOT.parent.glob("nvidia/*/bin/nvcc"))


def _inspect(nvcc: str) -> Toolkit | None:
    release = re.search(r"release (\d+)\.\d+, V(\S+)", output_of(nvcc, "--version") or "")
    if not release or release[1] != str(torch.version.cuda).split(".")[0]:
        return None
    # nvcc may be a wrapper script far from its toolkit, but a dry run names the real folders.
    plan = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull) or ""
    homes = [Path(top).resolve() for top in re.findall(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)]
    homes += [Path(path).resolve().parent for path in re.findall(r'"-I([^"]+/include)"', plan)]
    for home in [*homes, Path(nvcc).parents[1]]:
        name = f"libcudart.so.{release[1]}"
        runtimes = [*home.glob(f"lib*/{name}"), *home.glob(f"lib/*-linux-gnu/{name}")]
        if runtimes and (home / "include/cuda_runtime.h").is_file():
            return Toolkit(nvcc, release[2], home / "include", runtimes[0])
    return None


def find_toolkit() -> Toolkit | None:
    """The first complete toolkit of torch's major CUDA version."""
    return next(filter(None, map(_inspect, _candidates())), None)


def architecture_flags(toolkit: Toolkit) -> list[str]:
    """With none named, torch's own: nodes that share a cache may have different cards."""
    known = re.findall(r"sm_(\d+)", output_of(toolkit.nvcc, "--list-gpu-code") or "")
    chosen = named_architectures()
    if not chosen:
        of_torch = re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags() or "")
        chosen = [each for each in known if each in of_torch] or known
    if not chosen or any(each.rstrip("af") not in known for each in chosen):
        raise BuildError(
            f"nvcc {toolkit.version} compiles for sm_{', sm_'.join(known)}, not for all of "
            f"TORCH_CUDA_ARCH_LIST={os.environ.get('TORCH_CUDA_ARCH_LIST')}: correct or unset it."
        )
    newest = max(int(each.rstrip("af")) for each in chosen)
    binaries = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in sorted(set(chosen))]
    return [*binaries, f"-gencode=arch=compute_{newest},code=compute_{newest}"]  # For later cards.
