"""Which queue a free slot goes to: the one with the fewest running for its weight.

Ties go by weighted fair queueing: the queue with the lowest virtual finish time is next, and each
job adds 1 / weight to its queue's.
"""

import heapq
import math
from collections.abc import Mapping

_QUEUES_REMEMBERED = 2000


class QueueTurns:
    def __init__(self) -> None:
        self._finish_times: dict[str, float] = {}
        self._virtual_now = 0.0

    def share(
        self, slots: int, weights: Mapping[str, int], running: Mapping[str, int]
    ) -> dict[str, int]:
        """The slots for each queue, as if they were given out one by one."""
        if len(weights) == 1:
            return dict.fromkeys(weights, slots)
        jobs = {queue: running.get(queue, 0) for queue in weights}
        queues = [
            (jobs[queue] / weight, self._finish_times.get(queue, -math.inf), queue)
            for queue, weight in weights.items()
        ]
        # Every queue is sure to be filled up to this level, so only the rest go one by one.
        level = min(queues)[0] + (slots - len(queues)) / sum(weights.values())
        shares = {x: max(0, int(level * weights[x]) - jobs[x]) for _, _, x in sorted(queues)}
        queues = [((jobs[x] + shares[x]) / weights[x], turn, x) for _, turn, x in queues]
        heapq.heapify(queues)
        for _ in range(slots - sum(shares.values())):
            _, turn, queue = queues[0]
            shares[queue] += 1
            heapq.heapreplace(queues, ((jobs[queue] + shares[queue]) / weights[queue], turn, queue))
        return {queue: share for queue, share in shares.items() if share}

    def charge(self, served: Mapping[str, float]) -> None:
        """Count jobs by weight. A queue that was idle or held has no credit saved."""
        times = self._finish_times
        starts = {queue: max(times.pop(queue, 0.0), self._virtual_now) for queue in served}
        times.update((queue, starts[queue] + amount) for queue, amount in served.items())
        while len(times) > _QUEUES_REMEMBERED:
            del times[next(iter(times))]
        self._virtual_now = max(starts.values(), default=self._virtual_now)
