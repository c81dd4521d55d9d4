import random

import pytest
import torch

from support.packing import DTYPES, assert_same_bits, awkward_values, dtype_name, math_dtype


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_random_sums_have_the_bits_of_an_ordered_sum(kernels, cpu_variant, dtype):
    rng = random.Random(0)
    torch.manual_seed(0)
    for count in [*range(70), 1000, 4099]:
        terms = rng.randint(1, 8)
        memory = awkward_values((terms + 2) * (count + 9), dtype).view(terms + 2, -1)
        start = rng.randrange(9)
        rows = memory[:, start : start + count]
        weighted = [(row, rng.choice([1.0, 1 / terms, -0.3])) for row in rows[:terms]]
        written = rng.sample(range(terms + 2), rng.randint(1, terms + 2))  # Terms among them.

        shares = [row.to(math_dtype(dtype)) * weight for row, weight in weighted]
        expected = memory.clone()
        expected[written, start : start + count] = sum(shares[1:], shares[0]).to(dtype)

        kernels.weighted_sum(weighted, [rows[row] for row in written], cpu_variant)
        assert_same_bits(memory, expected)


def test_half_types_are_summed_in_fp32(kernels, cpu_variant):
    terms = [(torch.full((45,), value, dtype=torch.bfloat16), 1.0) for value in (256, 1, 1)]
    target = torch.empty(45, dtype=torch.bfloat16)
    kernels.weighted_sum(terms, [target], cpu_variant)
    assert target.tolist() == [258] * 45  # In bfloat16, 256 + 1 is 256.


def test_the_sum_of_nothing_is_zero(kernels):
    target = torch.full((45,), torch.nan)
    kernels.weighted_sum([], [target])
    assert_same_bits(target, torch.zeros(45))
