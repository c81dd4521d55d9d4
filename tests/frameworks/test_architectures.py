import pytest

from support import model_cases
from support.oracle import cases_in, check_case


@pytest.mark.parametrize("case", cases_in(model_cases), ids=lambda case: case.name)
def test_real_architectures_are_exact(case, transport):
    check_case(case, world=2 if transport == "shared_memory" else 3, steps=4)
