"""What a worker remembers of a line whose open keys are few among many held ones.

Walking such a line costs a seek and a gate for each held key. So for a while after one walk, claims
go only to the lanes that were open then, have opened since, or have had jobs enqueued. That decides
where to look, and never what may start.
"""

import heapq
from collections.abc import Iterable

from actors.store import lanes
from actors.store.lanes import Lane, Line, Position
from actors.store.sql import Operation
from actors.store.transaction import Transaction

MANY_KEYS = 200
_SPARE_LANES = 50  # Looked up beyond those wanted, since some have run dry.

_NEWEST = "SELECT coalesce(max(id), 0) FROM actors_jobs"
_ENQUEUED = """
    SELECT DISTINCT rank, key FROM actors_jobs
    WHERE id > :after AND id <= :newest AND state = 'pending' AND queue = :queue AND task = :task"""


def rest_after(held: int) -> float:
    """The seconds until the next walk, which keep walking to a small share of the time."""
    return min(held * 0.0004, 10 + held * 0.00005)


def newest_job() -> Operation[int]:
    newest: int = (yield _NEWEST, {})[0][0]
    return newest


class Crowd:
    def __init__(self, found: list[Lane], held: list[Lane], newest: int, now: float) -> None:
        self.newest = newest
        self.good_until = now + rest_after(len(held))
        self._open = {(lane.rank, lane.key) for lane in (*found, *held)}
        self._held: list[tuple[float, int, str]] = []  # A heap, by when each may open.
        self.set_aside(held, now)

    def set_aside(self, held: Iterable[Lane], now: float) -> None:
        for lane in held:
            if (opens_at := max(gate.opens_at for gate in lane.gates)) > now:
                self._open.discard((lane.rank, lane.key))
                heapq.heappush(self._held, (opens_at, lane.rank, lane.key))

    def next_look(self) -> tuple[str, float]:
        """The first key that may open, and when to look for it or for one that is not known."""
        opens_at, _, key = self._held[0]
        return key, min(opens_at, self.good_until)

    def catch_up(self, tx: Transaction, line: Line) -> Operation[bool]:
        """Add the lanes that may have opened. False if it is time for a walk of the whole line."""
        while self._held and self._held[0][0] <= tx.now:
            self._open.add(heapq.heappop(self._held)[1:])
        if tx.now >= self.good_until or 4 * len(self._open) >= len(self._held):
            return False
        after, self.newest = self.newest, (yield from newest_job())
        if self.newest > after:
            since = {"after": after, "newest": self.newest, "queue": line.queue, "task": line.task}
            self._open.update((rank, key) for rank, key in (yield _ENQUEUED, since))
        return True

    def walk(
        self, tx: Transaction, line: Line, after: Position, end: Position, steps: int
    ) -> Operation[list[Lane]]:
        """`lanes.walk`, over the lanes that may be open."""
        places = sorted(
            each
            for each in self._open
            if lanes.beyond(*each, after) and not lanes.beyond(*each, end)
        )
        found: list[Lane] = []
        while places and len(found) < steps:
            some, places = places[: steps + _SPARE_LANES], places[steps + _SPARE_LANES :]
            visited = yield from lanes.visit(line, some)
            self._open -= set(some) - {(lane.rank, lane.key) for lane in visited}
            found += visited
        return found[:steps]
