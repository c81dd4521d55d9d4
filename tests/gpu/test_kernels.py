"""The CUDA kernels themselves. tests/kernels runs their code on the host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from emulator.counters import count, needs_emulator
from flexreduce._build import load
from gpu.devices import TWO_RANKS, needs_cuda, on_devices
from support.build import load_kernels
from support.faults import our_warnings
from support.oracle import Subject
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


def test_the_fallback_packs_the_same_bits():
    on_devices(pack_at_random_with_aten)


def bytes_written_by_the_fallback(rank, world):
    shares = []
    for source, target in CASTS:
        if source != torch.float64 or target.itemsize > 2:  # That cast goes by way of float.
            values, packed = torch.ones(10**4, dtype=source), torch.empty(10**4, dtype=target)
            before = count("bytes written")
            load_kernels().pack([values], [packed], 0.5, "aten")
            shares.append((count("bytes written") - before) / packed.nbytes)
    return shares


@needs_emulator
def test_the_fallback_makes_one_pass():
    assert on_devices(bytes_written_by_the_fallback) == [pytest.approx([1] * 14, abs=0.001)]


def train_and_listen(rank, world):
    with our_warnings() as texts:
        subject = Subject(rank, world)
        subject.check_steps()
    return subject.model.stats().kernels, texts


@needs_emulator
def test_a_card_newer_than_nvrtc_gets_our_kernel():
    newer = {"EMULATOR_ARCHITECTURE": "990"}
    assert on_devices(train_and_listen, TWO_RANKS, newer) == [("cuda", [])] * 2


@needs_emulator
def test_a_kernel_that_does_not_compile_warns_once_and_aten_serves():
    older = {"EMULATOR_ARCHITECTURE": "20"}
    for kernels, (warning,) in on_devices(train_and_listen, TWO_RANKS, older):
        assert kernels == "aten" and "does not compile for sm_20" in warning


def pack_in_a_new_thread(rank, world):
    values = torch.ones(3)
    with ThreadPoolExecutor() as thread:
        thread.submit(load_kernels().pack, [values], [values], 0.5).result()
    return values.tolist()


def test_a_thread_that_has_not_used_cuda_can_pack():
    assert on_devices(pack_in_a_new_thread) == [[0.5] * 3]


def halve_a_long_span(rank, world):
    values = torch.ones(2**31 + 77, dtype=torch.float16)
    load_kernels().pack([values[1:]], [values[1:]], 0.5)
    return values[0].item(), values[1:].amin().item(), values[1:].amax().item()


@pytest.mark.slow
def test_a_span_of_more_than_2_to_the_31_elements():
    assert on_devices(halve_a_long_span) == [(1, 0.5, 0.5)]
