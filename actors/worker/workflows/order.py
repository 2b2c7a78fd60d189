"""The order in which a run is given its outcomes. Nothing here waits or does I/O.

Each outcome has a place. A new one takes the next, and a stored one keeps its own:

    place  entry   begun after  straight after it?
    1      fetch   0            yes
    2      slow    1            no, its branch slept first
    3      quick   1            yes

On a later run `quick` is asked for while the other branch still sleeps. It is not given, since
`slow` is on its way. Had `slow` been begun straight after `fetch`, it would have been asked for by
now, so the code has changed and it is passed over.
"""

import heapq
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Generic, TypeVar

from actors.model.steps import StepKey, StepRow

T = TypeVar("T")


class Order(Generic[T]):
    def __init__(self, stored: Collection[StepRow]) -> None:
        self.last_given = 0
        self._last_place = max((row.place or 0 for row in stored), default=0)
        self._last_built_on = max((row.begun_after or 0 for row in stored), default=0)
        self._offered: dict[int, T] = {}
        self._places: list[int] = []  # A heap. Those that were withdrawn are skipped.
        delayed = [row for row in stored if row.bystanders is not None]
        self._delayed = sorted(delayed, key=lambda row: row.begun_after or 0)[::-1]  # First last.
        self._not_asked_for = {row.key for row in delayed}

    def skip(self, places: int) -> None:
        self.last_given = self._last_place = places

    def note_asked(self, key: StepKey) -> None:
        self._not_asked_for.discard(key)

    def was_given(self, row: StepRow) -> bool:
        """Whether an earlier run is known to have had this outcome, and gone on from it."""
        return row.place is not None and row.place <= self._last_built_on

    def offer(self, item: T, place: int | None = None) -> int:
        """Put an outcome in line. It goes last if it has no place, or its place has gone by."""
        if place is None or place <= self.last_given:
            place = self._last_place = self._last_place + 1
        self._offered[place] = item
        heapq.heappush(self._places, place)
        return place

    def has(self, place: int | None) -> bool:
        return place in self._offered

    def withdraw(self, place: int | None) -> None:
        self._offered.pop(place or 0, None)

    def first(self) -> T | None:
        while self._places and self._places[0] not in self._offered:
            heapq.heappop(self._places)
        return self._offered[self._places[0]] if self._places else None

    def note_given(self, place: int) -> None:
        self.last_given = place
        del self._offered[place]
        if not self._offered:
            self._places.clear()
        while self._delayed and (self._delayed[-1].begun_after or 0) < place:
            self._delayed.pop()

    def overdue(self, place: int | None) -> Iterator[StepRow]:
        """The entries that had been begun by this place, or by the end, and may be on their way."""
        for row in reversed(self._delayed):
            if place is not None and (row.begun_after or 0) >= place:
                return
            if row.key in self._not_asked_for:
                yield row


def write_bystanders(names: Iterable[str]) -> str:
    """Branches that were at work when an entry was begun, and had nothing to do with it."""
    return json.dumps(sorted(names))


def may_lead_to(row: StepRow, at_work: set[str]) -> bool:
    return bool(at_work.difference(json.loads(row.bystanders or "[]")))
