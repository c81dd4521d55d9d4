import pytest

from support.build import load_kernels


@pytest.fixture(scope="session")
def kernels():
    return load_kernels()


@pytest.fixture(params=["avx2", "portable"])
def cpu_variant(request, kernels):
    if request.param not in kernels.cpu_variants():
        pytest.skip(f"this processor has no {request.param}")
    return request.param
