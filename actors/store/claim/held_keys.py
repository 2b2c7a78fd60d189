"""What a worker remembers of lanes whose open keys are few among many held ones.

Walking such a lane costs a seek and a limiter for each held key. So for a while after one walk, claims
go only to the groups that were open then, have opened since, or have had jobs enqueued. That decides
where to look, and never what may start.
"""

import heapq
from collections.abc import Iterable

from actors.store.claim import ready_index
from actors.store.claim.ready_index import KeyGroup, Lane, Position
from actors.store.sql.dialects import Operation, chunks
from actors.store.transaction import Transaction

MANY_KEYS = 200
"""Up to this many held keys in all, each claim walks past them afresh."""
_HELD_PER_OPEN = 4  # With fewer, a walk costs little more than the open groups do.
_KEPT_SECONDS = 2.0  # Past its use, a crowd still counts towards the held keys in all.

_ENQUEUED = """
    SELECT DISTINCT rank, key FROM actors_jobs
    WHERE id > :after AND id <= :newest AND finished_at IS NULL AND queue = :queue AND task = :task
"""


def rest_after(held: int) -> float:
    """The seconds until the next walk, which keep walking to a small share of the time."""
    return min(held * 0.0004, 10 + held * 0.00005) if held > MANY_KEYS else 0.0


class HeldKeys:
    def __init__(self, seen: Iterable[KeyGroup], newest: int) -> None:
        self.newest = newest
        self.good_until = 0.0
        self.open = {(group.rank, group.key) for group in seen}
        self.held: list[tuple[float, int, str]] = []  # A heap, by when each may open.

    def set_aside(self, held: Iterable[KeyGroup], now: float) -> None:
        for group in held:
            if (
                opens_at := max((limiter.opens_at for limiter in group.limiters), default=now)
            ) > now:
                self.open.discard((group.rank, group.key))
                heapq.heappush(self.held, (opens_at, group.rank, group.key))

    def next_look(self) -> tuple[str, float]:
        """The first key that may open, and when to look for it or for one that is not known."""
        opens_at, _, key = self.held[0]
        return key, min(opens_at, self.good_until)

    def walk(
        self, tx: Transaction, lane: Lane, after: Position, end: Position, steps: int
    ) -> Operation[list[KeyGroup]]:
        """`ready_index.walk`, over the groups that may be open."""
        places = [
            x
            for x in self.open
            if ready_index.beyond(*x, after) and not ready_index.beyond(*x, end)
        ]
        found: list[KeyGroup] = []
        for some in chunks(sorted(places), max(steps, 200)):  # Many may have run dry.
            found += yield from ready_index.visit(lane, some)
            if len(found) >= steps:
                break
        return found[:steps]


class HeldKeyCache:
    def __init__(self) -> None:
        self._by_lane: dict[tuple[str, str], HeldKeys] = {}

    def remember(self, lane: Lane, found: list[KeyGroup], held: list[KeyGroup], now: float) -> None:
        """Take note of a walk over all of the lane's groups."""
        self._by_lane.pop((lane.queue, lane.task), None)
        if len(held) > _HELD_PER_OPEN:
            kept = {x: c for x, c in self._by_lane.items() if now < c.good_until + _KEPT_SECONDS}
            crowd = kept[lane.queue, lane.task] = HeldKeys((*found, *held), lane.newest)
            crowd.set_aside(held, now)
            crowd.good_until = now + rest_after(sum(len(each.held) for each in kept.values()))
            self._by_lane = kept

    def recall(self, tx: Transaction, lane: Lane) -> Operation[HeldKeys | None]:
        """The lane's crowd, up to date. None if it is time for a walk of the whole lane."""
        crowd = self._by_lane.get((lane.queue, lane.task))
        if not crowd or tx.now >= crowd.good_until:
            return None
        while crowd.held and crowd.held[0][0] <= tx.now:
            crowd.open.add(heapq.heappop(crowd.held)[1:])
        if len(crowd.held) <= _HELD_PER_OPEN * len(crowd.open):
            return None
        if lane.newest > crowd.newest:
            ids = {"after": crowd.newest, "newest": lane.newest}
            enqueued = yield _ENQUEUED, {"queue": lane.queue, "task": lane.task, **ids}
            crowd.open.update((rank, key) for rank, key in enqueued)
            crowd.newest = lane.newest
        return crowd
