"""What a worker remembers of lanes whose open keys are few among many held ones.

Walking such a lane costs a seek and a limiter for each held key. So for a while after one walk,
claims go only to the groups that were open then, have opened since, or have had jobs enqueued.
That decides where to look, and never what may start.
"""

import copy
import heapq
from collections.abc import Iterable

from actors.store.claim import ready_index
from actors.store.claim.ready_index import KeyGroup, Lane, Position
from actors.store.sql.operation import Operation, chunks
from actors.store.transaction import Transaction

MANY_KEYS = 200
"""Up to this many held keys in all, each claim walks past them afresh."""
_HELD_PER_OPEN = 4  # With fewer, a walk costs little more than the open groups do.
_KEPT_SECONDS = 2.0  # Past its use, an entry still counts towards the held keys in all.

_ENQUEUED = """
    SELECT DISTINCT rank, key FROM actors_jobs
    WHERE id > :after AND id <= :newest AND finished_at IS NULL AND queue = :queue AND task = :task
"""


def rest_after(held: int) -> float:
    """The seconds until the next walk, which keep walking to a small share of the time."""
    return min(held * 0.0004, 10 + held * 0.00005) if held > MANY_KEYS else 0.0


class HeldKeys:
    """The groups of one lane, by rank and key, sorted into the open and the held."""

    def __init__(self, seen: Iterable[KeyGroup], newest: int) -> None:
        self.newest = newest
        self.good_until = 0.0
        self.open = {(group.rank, group.key) for group in seen}
        self.held: list[tuple[float, int, str]] = []  # A heap, by when each may open.

    def copy(self) -> "HeldKeys":
        twin = copy.copy(self)
        twin.open, twin.held = set(self.open), list(self.held)
        return twin

    def set_aside(self, held: Iterable[KeyGroup], now: float) -> None:
        for group in held:
            opens_at = max((limiter.opens_at for limiter in group.limiters), default=now)
            if opens_at > now:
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
        places = [each for each in self.open if after.is_before(*each) and not end.is_before(*each)]
        found: list[KeyGroup] = []
        for some in chunks(sorted(places), max(steps, 200)):  # Many may have run dry.
            found += yield from ready_index.visit(lane, some)
            if len(found) >= steps:
                break
        return found[:steps]


class HeldKeyCache:
    def __init__(self, by_lane: dict[tuple[str, str], HeldKeys] | None = None) -> None:
        self._by_lane = by_lane or {}

    def copy(self) -> "HeldKeyCache":
        """Entries are shared, until `recall` hands one out to be changed."""
        return HeldKeyCache(dict(self._by_lane))

    def remember(self, lane: Lane, found: list[KeyGroup], held: list[KeyGroup], now: float) -> None:
        """Take note of a walk over all of the lane's groups."""
        self._by_lane.pop((lane.queue, lane.task), None)
        if len(held) <= _HELD_PER_OPEN:
            return
        self._by_lane = {
            name: entry
            for name, entry in self._by_lane.items()
            if now < entry.good_until + _KEPT_SECONDS
        }
        entry = self._by_lane[lane.queue, lane.task] = HeldKeys((*found, *held), lane.newest)
        entry.set_aside(held, now)
        entry.good_until = now + rest_after(sum(len(each.held) for each in self._by_lane.values()))

    def recall(self, tx: Transaction, lane: Lane) -> Operation[HeldKeys | None]:
        """The lane's entry, up to date. None if it is time for a walk of the whole lane."""
        entry = self._by_lane.get((lane.queue, lane.task))
        if not entry or tx.now >= entry.good_until:
            return None
        entry = self._by_lane[lane.queue, lane.task] = entry.copy()
        while entry.held and entry.held[0][0] <= tx.now:
            _, rank, key = heapq.heappop(entry.held)
            entry.open.add((rank, key))
        if len(entry.held) <= _HELD_PER_OPEN * len(entry.open):
            return None
        if lane.newest > entry.newest:
            ids = {"after": entry.newest, "newest": lane.newest}
            entry.open.update((yield _ENQUEUED, {"queue": lane.queue, "task": lane.task, **ids}))
            entry.newest = lane.newest
        return entry
