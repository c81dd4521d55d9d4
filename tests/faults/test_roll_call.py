"""The roll call of a large job: simulated ranks take their polls in turn, on one real store."""

import random

import pytest
import torch.distributed as dist

from flexreduce._ranks.roll_call import Attendance, Missing

POLLS_BEFORE_THE_LOG = 9  # A rank signs from the third of a stall's twelve polls.


class CountingStore:
    def __init__(self, store):
        self.store, self.calls, self.bytes = store, 0, 0

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.store, name)(*arguments)
            self.calls += 1
            self.bytes += sum(map(len, arguments)) + (len(result) if type(result) is bytes else 0)
            return result

        return call


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path):
    if request.param == "file":
        return dist.FileStore(str(tmp_path / "store"), 1)
    return dist.TCPStore("127.0.0.1", 0, 1, is_master=True)


def attend(store, size, absent):
    return [Attendance(store, "job", rank, size) for rank in range(size) if rank not in absent]


def take_polls(ranks, count):
    dice = random.Random(0)
    for _ in range(count):
        for rank in dice.sample(ranks, len(ranks)):
            rank.poll()


def test_every_waiting_rank_learns_who_is_missing(store):
    ranks = attend(store, 256, absent={0, 77, 255})
    take_polls(ranks, POLLS_BEFORE_THE_LOG)
    assert {rank.missing for rank in ranks} == {Missing(3, (0, 77, 255))}
    ranks.pop().leave()  # As the first rank to time out does, a moment before the others.
    take_polls(ranks, 1)
    assert {rank.missing for rank in ranks} == {Missing(3, (0, 77, 255))}


def test_the_answer_follows_ranks_that_stop_arrive_and_finish(store):
    ranks = attend(store, 32, absent={5})
    take_polls(ranks, POLLS_BEFORE_THE_LOG)
    *ranks, finished = [*ranks[20:], Attendance(store, "job", 5, 32)][::-1]
    finished.leave()
    take_polls(ranks, POLLS_BEFORE_THE_LOG)
    assert {rank.missing for rank in ranks} == {Missing(21, (0, 1, 2, 3, 4, 6, 7, 8))}


def test_traffic_is_linear_in_the_ranks_and_steady_in_time():
    def cost_per_rank_and_poll(size, polls):
        store = CountingStore(dist.TCPStore("127.0.0.1", 0, 1, is_master=True))
        take_polls(attend(store, size, absent=range(size // 2, size)), polls)
        return store.calls / (size // 2) / polls, store.bytes / (size // 2) / polls

    (small_calls, small_bytes), (large_calls, large_bytes), (_, long_bytes) = (
        cost_per_rank_and_poll(*job) for job in [(32, 12), (256, 12), (256, 60)]
    )
    assert large_calls <= small_calls < 3
    # Numbers get more digits, but a cost that grew with the ranks would be eight times as great.
    assert max(large_bytes, long_bytes) < 1.5 * small_bytes < 300


def test_the_store_holds_a_bounded_amount_and_nothing_afterwards():
    store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True)
    before, ranks = store.num_keys(), attend(store, 256, absent={1})
    for _ in range(30):
        take_polls(ranks, 1)
        assert store.num_keys() == before + 2
        assert len(store.get("job/signatures")) < 256 * 40
    for rank in ranks:
        rank.leave()
    assert store.num_keys() == before
