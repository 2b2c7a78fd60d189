"""The line at a limiter."""

import random

from actors.model.line import Line, Waiter


def test_the_lanes_of_a_line_never_all_wait_for_each_other():
    seeded = random.Random(0)
    for _ in range(2000):
        waiters = [
            Waiter(since, seeded.choice("ab"), f"task {since}", seeded.randint(-1, 1), "", 10)
            for since in range(seeded.randint(2, 5))
        ]
        line = Line(waiters, 10, lambda waiter, lane: False, lambda queue: 1)
        # The job that has a lane's place may outrank the lane's head, as a suspect can.
        lanes = [each._replace(rank=each.rank + seeded.randint(0, 1)) for each in waiters]
        assert any(line.reserved_from(lane).room == 0 for lane in lanes), waiters
