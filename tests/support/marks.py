import pytest


def slow(*values, **options):
    """A variant of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
