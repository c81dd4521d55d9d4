"""Every pack gives ATen's bits. "grid" is the CUDA kernel's own code, run thread by thread."""

import functools
import mmap
from pathlib import Path

import pytest
import torch

from support.packing import CASTS, assert_same_bits, check_random_pack, dtype_name, packed

MAP_NORESERVE = 0x4000


@pytest.fixture(params=["avx2", "portable", "aten", "grid"])
def pack(request, kernels):
    if request.param == "grid":
        return kernels.pack_on_host_grid
    if request.param not in ["aten", *kernels.cpu_variants()]:
        pytest.skip(f"this processor has no {request.param}")
    return functools.partial(kernels.pack, kernels=request.param)


@pytest.mark.parametrize(("source", "target"), CASTS, ids=dtype_name)
def test_random_spans(pack, source, target):
    for seed in range(4):
        check_random_pack(pack, source, target, 4 * CASTS.index((source, target)) + seed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name)
def test_every_half_value_and_every_tie_between_two(pack, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(len(every))
    pack([every], [wide], 1.0)
    assert_same_bits(wide, every.float())

    ties = (wide[:-1].double() / 2 + wide[1:].double() / 2).float()
    near = torch.cat([ties, ties.nextafter(wide[:-1]), ties.nextafter(wide[1:])])
    narrow = torch.empty(len(near), dtype=dtype)
    pack([near], [narrow], 1.0)
    assert_same_bits(narrow, near.to(dtype))


def test_a_nan_with_a_full_payload_stays_a_nan(pack):
    target = torch.zeros(64, dtype=torch.bfloat16)
    pack([torch.full((64,), -1, dtype=torch.int32).view(torch.float32)], [target], 1.0)
    assert target.isnan().all()


def test_scaling_comes_before_a_narrowing_cast(pack):
    target = torch.zeros(33, dtype=torch.float16)
    pack([torch.full((33,), 2.0**17)], [target], 0.25)
    assert target.tolist() == [2.0**15] * 33


def test_the_default_is_the_fastest_variant(kernels):
    has_avx2 = {"avx2", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
    assert kernels.pack_kernels(torch.device("cpu")) == ("avx2" if has_avx2 else "portable")
    assert kernels.pack_kernels(torch.device("meta")) == "aten"
    check_random_pack(kernels.pack, torch.float32, torch.float32, seed=2)


def test_bad_calls_are_refused(kernels):
    integers, halves = torch.ones(4, dtype=torch.int32), torch.ones(4, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="not Int"):
        kernels.pack([integers], [integers], 0.5)
    with pytest.raises(RuntimeError, match="cast in place"):
        kernels.pack([halves], [halves.view(torch.bfloat16)], 0.5)


def test_the_grid_launches_again_only_past_the_argument_limit(kernels):
    def launches(spans, scale=0.5):
        tensors = list(torch.ones(spans, 3))
        return kernels.pack_on_host_grid(tensors, tensors, scale)

    limit = kernels.BATCH_SPANS
    assert [launches(n) for n in (1, limit, limit + 1, 2 * limit)] == [1, 1, 2, 2]
    assert launches(limit, scale=1.0) == 0


def test_the_grid_reaches_past_32_bits(kernels):
    """Only the last tiles run, so that the pages before them are never touched."""
    beyond, count = 2**32, 2**32 + kernels.TILE_ELEMENTS + 5
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    source, target = (
        torch.frombuffer(mmap.mmap(-1, 2 * count, flags), dtype=torch.float16) for _ in range(2)
    )
    source[beyond - 8 :].uniform_(1, 2)
    kernels.pack_on_host_grid([source], [target], 0.5, first_tile=beyond // kernels.TILE_ELEMENTS)
    assert_same_bits(target[beyond:], packed(source[beyond:], torch.float16, 0.5))
    assert not target[beyond - 8 : beyond].any()
