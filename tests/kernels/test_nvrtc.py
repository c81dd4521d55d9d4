"""The CUDA kernel compiles with what torch brings. That takes neither a GPU nor nvcc."""

import re

import pytest
import torch

from support.packing import CASTS

pytestmark = [
    pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch"),
    pytest.mark.torch_internals,
]

UNKNOWN_ARCHITECTURE = 990


@pytest.fixture(autouse=True)
def no_programs(kernels, monkeypatch):
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize("which", ["oldest", "8.0", "9.0", "newest"])
def test_every_cast_compiles_to_machine_code(kernels, which):
    known = kernels.nvrtc_architectures()
    architecture = {"oldest": known[0], "8.0": 80, "9.0": 90, "newest": known[-1]}[which]
    names = set()
    for source, target in CASTS:
        image, name = kernels.compile_pack_kernel(architecture, source, target)
        assert image.startswith(b"\x7fELF") and b".text." + name in image
        assert f"-arch sm_{architecture} ".encode() in image
        names.add(name)
    assert len(names) == len(CASTS)


def ptx_of(kernels, source, target):
    return kernels.compile_pack_kernel(UNKNOWN_ARCHITECTURE, source, target)[0].decode()


def test_a_card_newer_than_nvrtc_gets_ptx(kernels):
    newest = kernels.nvrtc_architectures()[-1]
    assert f".target sm_{newest}" in ptx_of(kernels, torch.float32, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_threads_move_sixteen_bytes_at_once_and_keep_nothing_in_local_memory(kernels, dtype):
    ptx = ptx_of(kernels, dtype, dtype)
    for access in ("ld", "st"):
        assert re.search(rf"\b{access}(\.global)?\.(v4\.[bfu]32|v2\.[bu]64)", ptx)
    assert ".local" not in ptx and "fma" not in ptx


def test_a_card_older_than_nvrtc_is_refused(kernels):
    with pytest.raises(RuntimeError, match="does not compile for sm_20"):
        kernels.compile_pack_kernel(20, torch.float32, torch.float32)
