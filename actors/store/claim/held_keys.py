"""What a worker remembers of lanes whose open keys are few among many held ones.

Walking such a lane costs a seek and a limiter for each held key. So after one walk, held keys are
set aside, and claims go only to the others. A key comes back when its hold runs out, or when
there is news of it (`limits/key_news.py`). That decides where to look, and never what may start.
"""

import bisect
import copy
import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from actors.store.claim import ready_index
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.ready_index import Position
from actors.store.limits import key_news
from actors.store.limits.key_news import Bookmark, News
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

MANY_KEYS = 200
"""Up to this many held groups in all, each claim walks past them afresh."""
_HELD_PER_OPEN = 4  # With fewer, a walk costs little more than the open keys do.
_KEPT_SECONDS = 2.0  # Past its use, an entry still counts towards the groups in all.


def rest_after(held: int) -> float:
    """The seconds until the next walk, which drops what is stale and takes little of the time."""
    return max(10.0, held * 0.005) if held > MANY_KEYS else 0.0


class HeldKey(NamedTuple):
    opens_at: float
    name: str


class HeldKeys:
    """The keys of one lane, sorted into the open and the held."""

    def __init__(self, seen: Iterable[KeyGroup], walked_at: float) -> None:
        self.walked_at = self.good_until = walked_at
        self.groups = 0
        # The ranks at which each key has jobs. Copies share what the walk found.
        self._walked: dict[str, list[int]] = {}
        self._changed: dict[str, list[int]] = {}
        for group in seen:
            bisect.insort(self._walked.setdefault(group.key, []), group.rank)
            self.groups += 1
        self.open = set(self._walked)
        self._held: list[HeldKey] = []  # A heap, of those that time will open.
        self._held_in_this_claim: set[str] = set()

    def copy(self) -> "HeldKeys":
        twin = copy.copy(self)
        twin.open, twin._held, twin._changed = set(self.open), list(self._held), dict(self._changed)
        twin._held_in_this_claim = set()
        return twin

    def set_aside(self, held: Iterable[KeyGroup], now: float) -> None:
        for group in held:
            # A batch, or the turn of an ordered key, may be at another of the key's ranks.
            if len(self._ranks(group.key)) > 1 and not group.is_held_by_key:
                continue
            self._held_in_this_claim.add(group.key)
            if group.key in self.open and (opens_at := group.opens_at(now)) > now:
                self.open.remove(group.key)
                if opens_at < math.inf:
                    heapq.heappush(self._held, HeldKey(opens_at, group.key))

    def reopen_due(self, now: float) -> None:
        while self._held and self._held[0].opens_at <= now:
            self.open.add(heapq.heappop(self._held).name)

    def hear(self, news: News) -> None:
        if news.rank not in (ranks := self._ranks(news.key)):
            self._changed[news.key] = sorted([*ranks, news.rank])
        self.open.add(news.key)

    def next_to_open(self) -> HeldKey | None:
        return self._held[0] if self._held else None

    def walk(
        self, tx: Transaction, lane: Lane, after: Position, end: Position, steps: int
    ) -> Operation[list[KeyGroup]]:
        """`ready_index.walk`, over the groups that may be open."""
        keys = self.open - self._held_in_this_claim
        places = heapq.merge(*[self._places(key, after, end) for key in keys])
        found: list[KeyGroup] = []
        while len(found) < steps and (some := list(islice(places, max(steps, 200)))):
            visited = yield from ready_index.visit(lane, some)
            self._forget(set(some) - {(group.rank, group.key) for group in visited})
            found += visited
        return found[:steps]

    def _places(self, key: str, after: Position, end: Position) -> Iterator[tuple[int, str]]:
        ranks = self._ranks(key)
        for rank in islice(ranks, bisect.bisect_left(ranks, after.rank), None):
            if end.is_before(rank, key):
                return
            if after.is_before(rank, key):
                yield rank, key

    def _ranks(self, key: str) -> list[int]:
        return self._changed[key] if key in self._changed else self._walked.get(key, [])

    def _forget(self, empty: set[tuple[int, str]]) -> None:
        for key in {key for _, key in empty}:
            ranks = self._changed[key] = [x for x in self._ranks(key) if (x, key) not in empty]
            if not ranks:
                self.open.discard(key)
                if key not in self._walked:
                    del self._changed[key]


class HeldKeyCache:
    def __init__(self) -> None:
        self._by_lane: dict[tuple[str, str], HeldKeys] = {}
        self._bookmark: Bookmark | None = None
        self._read_at = -math.inf
        # These are of the present claim.
        self._has_read_news = False
        self._copied: set[tuple[str, str]] = set()

    def copy(self) -> "HeldKeyCache":
        """Entries are shared, until one is to be changed."""
        twin = HeldKeyCache()
        twin._by_lane = dict(self._by_lane)
        twin._bookmark, twin._read_at = self._bookmark, self._read_at
        return twin

    def begin_walk(self, tx: Transaction) -> Operation[None]:
        """Mark the news as read, since the walk will see all that it tells of."""
        if not self._has_read_news:
            self._has_read_news, self._by_lane = True, {}
            self._bookmark, self._read_at = (yield from key_news.bookmark(tx)), tx.now

    def remember(self, lane: Lane, found: list[KeyGroup], held: list[KeyGroup], now: float) -> None:
        """Take note of a walk over all of the lane's groups."""
        name = lane.queue, lane.task
        self._by_lane.pop(name, None)
        if len(held) > _HELD_PER_OPEN:
            entry = self._by_lane[name] = HeldKeys((*found, *held), now)
            self._copied.add(name)
            entry.set_aside(held, now)
            entry.good_until = now + rest_after(sum(x.groups for x in self._by_lane.values()))

    def set_aside(self, lane: Lane, held: list[KeyGroup], now: float) -> None:
        if (name := (lane.queue, lane.task)) in self._by_lane:
            self._own_copy(name).set_aside(held, now)

    def recall(
        self, tx: Transaction, lane: Lane, all_have_keys: bool
    ) -> Operation[HeldKeys | None]:
        """The lane's entry, up to date. None if it is time for a walk of the whole lane."""
        if self._by_lane and not self._has_read_news:
            yield from self._read_news(tx)
        name = lane.queue, lane.task
        if name not in self._by_lane or tx.now >= self._by_lane[name].good_until:
            return None
        entry = self._own_copy(name)
        entry.reopen_due(tx.now)
        if not all_have_keys:  # A job without a key makes no news, but is first in its rank.
            for head in (yield from ready_index.heads_of_ranks(lane, lane.rank - 1)):
                if not head.key:
                    entry.hear(News(lane.task, "", head.rank))
        return entry if entry.groups > (_HELD_PER_OPEN + 1) * len(entry.open) else None

    def _read_news(self, tx: Transaction) -> Operation[None]:
        lately = tx.now - _KEPT_SECONDS
        self._by_lane = {name: x for name, x in self._by_lane.items() if x.good_until > lately}
        may_have_missed_some = tx.now > self._read_at + 0.8 * key_news.KEPT_SECONDS
        if may_have_missed_some or not (self._bookmark and self._by_lane):
            self._by_lane = {}
            return
        all_news, self._bookmark = yield from key_news.read_since(tx, self._bookmark)
        self._has_read_news, self._read_at = True, tx.now
        for name in list(self._by_lane):
            for news in (each for each in all_news if each.task in ("", name[1])):
                if not news.key:
                    del self._by_lane[name]
                    break
                self._own_copy(name).hear(news)

    def _own_copy(self, name: tuple[str, str]) -> HeldKeys:
        if name not in self._copied:
            self._copied.add(name)
            self._by_lane[name] = self._by_lane[name].copy()
        return self._by_lane[name]
