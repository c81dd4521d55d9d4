"""Random pack calls, and what ATen says that they should give, on any device."""

import itertools
import random

import torch

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
CASTS = list(itertools.product(DTYPES, DTYPES))
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(value):
    return str(value).removeprefix("torch.")


def math_dtype(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


def assert_same_bits(actual, expected):
    """Tells 0.0 from -0.0, but not one NaN from another."""
    actual, nan = actual.cpu(), expected.isnan()
    assert torch.equal(actual.isnan(), nan)
    integers = _INTEGERS[expected.element_size()]
    assert torch.equal(actual.view(integers)[~nan], expected.view(integers)[~nan])


def awkward_values(count, dtype):
    """Ordinary values mixed with arbitrary bit patterns, infinities and signed zeros."""
    values = torch.randn(count, dtype=torch.float64).to(dtype)
    patterns = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    largest = torch.finfo(dtype).max
    edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, largest, 1e5], dtype=dtype)
    kind = torch.randint(8, (count,))
    values = torch.where(kind == 0, patterns, values)
    return torch.where(kind == 1, edges[torch.randint(len(edges), (count,))], values)


def packed(source, dtype, scale):
    """A double goes to a half type by way of float, on every torch."""
    return (source.to(math_dtype(source.dtype, dtype)) * scale).to(math_dtype(dtype)).to(dtype)


def check_random_pack(pack, source_dtype, target_dtype, seed, device="cpu"):
    """Packs spans of every kind and alignment into one bucket, whose gaps must not change."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    scale = [1.0, 0.5, 1 / 3, -7.0][seed % 4]
    counts = [rng.randrange(rng.choice([3, 40, 700])) for _ in range(rng.choice([5, 30, 330]))]
    counts += [8192 * rng.randint(1, 3) + rng.randint(-9, 9) for _ in range(3)]
    rng.shuffle(counts)
    size = sum(counts) + 8 * len(counts) + 16
    values, before = awkward_values(size, source_dtype), awkward_values(size, target_dtype)
    pool, bucket, expected = values.to(device, copy=True), before.to(device, copy=True), before

    sources, targets, end = [], [], 0
    for count in counts:
        start = end + rng.randrange(8)
        end = start + count
        targets.append(bucket[start:end])
        kind = rng.choice(["missing", "in place", "same alignment", "any alignment"])
        if kind == "missing":
            sources.append(None)
            expected[start:end] = 0
        elif kind == "in place" and source_dtype == target_dtype:
            sources.append(targets[-1])
            expected[start:end] = packed(expected[start:end], target_dtype, scale)
        else:
            origin = start + (rng.randrange(8) if kind == "any alignment" else 0)
            sources.append(pool[origin : origin + count])
            expected[start:end] = packed(values[origin : origin + count], target_dtype, scale)

    pack(sources, targets, scale)
    assert_same_bits(bucket, expected)
    assert_same_bits(pool, values)
