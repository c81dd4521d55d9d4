"""The CUDA kernels themselves. tests/kernels runs their code on the host."""

import torch

from flexreduce._build import load
from gpu.devices import needs_cuda, on_devices
from support.build import load_kernels
from support.packing import CASTS, check_random_pack

pytestmark = needs_cuda


def pack_at_random(rank, world):
    torch.set_default_device(None)
    for seed, (source, target) in enumerate(CASTS * 4):
        check_random_pack(load_kernels().pack, source, target, seed + seed // 16, "cuda")
    return load().pack_kernels(torch.device("cuda", 0))


def test_the_kernels_give_atens_bits():
    assert on_devices(pack_at_random) == ["cuda"]


def pack_at_random_with_aten(rank, world):
    def pack(sources, targets, scale):
        load_kernels().pack(sources, targets, scale, "aten")

    torch.set_default_device(None)
    for seed, (source, target) in enumerate(CASTS * 4):
        check_random_pack(pack, source, target, seed + seed // 16, "cuda")


def test_a_rank_without_nvcc_packs_the_same_bits():
    on_devices(pack_at_random_with_aten)


def halve_a_long_span(rank, world):
    values = torch.ones(2**31 + 77, dtype=torch.float16)
    load_kernels().pack([values[1:]], [values[1:]], 0.5)
    return values[0].item(), values[1:].amin().item(), values[1:].amax().item()


def test_a_span_of_more_than_2_to_the_31_elements():
    assert on_devices(halve_a_long_span) == [(1, 0.5, 0.5)]
