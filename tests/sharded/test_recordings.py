from flexreduce.sharded._recordings import Recordings
from flexreduce.sharded._requests import Gather


def test_each_wrong_recording_doubles_the_wait_for_the_next():
    recordings, waits = Recordings(), []
    for _ in range(3):
        waits.append(0)
        while not recordings.open_pass("forward"):
            recordings.record(Gather(0, False))
            recordings.end_pass()
            waits[-1] += 1
        recordings.abandon_pass()
    assert waits == [2, 4, 8]
