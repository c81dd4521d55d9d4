import pytest

from sharded.oracle import needs_support
from sharded.scenarios import SCENARIOS
from support.ranks import run_ranks

pytestmark = needs_support


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_gradients_match_bare_replicas(scenario):
    run_ranks(lambda rank, world: scenario(), SCENARIOS[scenario], timeout=20)
