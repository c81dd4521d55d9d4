from flexreduce.sharded._plans import Plans
from flexreduce.sharded._requests import Gather


def test_each_wrong_plan_doubles_the_wait_for_the_next():
    plans, waits = Plans(), []
    for _ in range(3):
        waits.append(0)
        while not plans.open_pass("forward"):
            plans.record(Gather(0, False))
            plans.end_pass()
            waits[-1] += 1
        plans.abandon_pass()
    assert waits == [2, 4, 8]
