"""Ranks that only meet ask again until one may go, so a meeting that nobody can leave is a hang."""

from itertools import combinations_with_replacement, product

from flexreduce.sharded._meeting import phases_that_may_end
from flexreduce.sharded._requests import Need, Phase, Request


def test_a_phase_may_end_only_if_some_rank_has_asked_to_end_it():
    kinds = [Request(*each) for each in product(Phase, [Need.COLLECTIVE, Need.END])]
    for requests in combinations_with_replacement(kinds, 3):
        asked = {request.phase for request in requests if request.need is Need.END}
        assert phases_that_may_end(requests) <= asked, requests
