"""Lanes and key groups, as one claim sees them. `ready_index.py` shows where they come from."""

import math
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from actors.model.limit import MAX_COST, Costs
from actors.model.limiter import HoldReason, Limiter
from actors.model.line import Waiter

_OF_ONE_RANK = HoldReason.BATCH, HoldReason.ORDER, HoldReason.TOO_COSTLY


class Lane(NamedTuple):
    queue: str
    task: str
    rank: int = 0  # These three are of its first group, if it has one.
    key: str = ""
    head: int | None = None
    has_more_groups: int | None = None  # These two come from SQL, and only their truth counts.
    has_suspects: int | None = None
    newest: int = 0  # The highest id of any job, in whatever lane.
    pending: int = 0

    def moved_on(self, head: int | None, taken: int = 0) -> "Lane":
        """What is left once a claim has taken some jobs. `_replace` takes three times as long."""
        return tuple.__new__(Lane, (*self[:4], head, *self[5:-1], self.pending - taken))

    def first_group(self) -> "KeyGroup":
        assert self.head
        return KeyGroup(self, self.rank, self.key, self.head)


class Turn(NamedTuple):
    """The job of an ordered key whose turn it is."""

    stage: int
    id: int
    state: str
    queue: str
    task: str
    rank: int
    crashes: int


class Details(NamedTuple):
    """Of a locked job."""

    id: int
    ready_since: float
    costs: str | None
    size: int


class KeyGroup:
    """Its jobs move from the index to `locked`, to `taken`. A batch goes by its first job."""

    # Defaults stand on the class, since a claim may make thousands and most never change them.
    is_single = False  # Whether the job at its cursor is the only one to take.
    exhausted = False  # Whether the index has no more jobs than those that were locked.
    has_too_costly = False  # Whether any of its jobs costs more than a limit could ever admit.
    lifo = False
    is_in_order = True  # Whether what it takes are its oldest jobs.
    ageing: float | None = None
    turn: Turn | None = None  # In an ordered task, unless it is simply its head's.
    lacks_mark = False  # Whether its next job was enqueued before its task was ordered.
    # By job, and only where they matter: see `locking.py`.
    costs: dict[int, Costs] | None = None
    levels: dict[int, int] | None = None
    batches: dict[int, list[int]] | None = None  # The jobs that follow it.

    def __init__(self, lane: Lane, rank: int, key: str, head: int) -> None:
        self.lane, self.rank, self.key = lane, rank, key
        self.head = head  # No job of it had a lower id when it was found.
        self.cursor = head  # The next job to look at has this id or lies beyond it.
        self.level = rank  # Less what its next job has gained by ageing.
        self.limiters: list[Limiter] = []
        self.locked: list[int] = []  # The next one to take is last.
        self.taken: list[int] = []

    @classmethod
    def of_job(cls, lane: Lane, rank: int, key: str, job: int) -> "KeyGroup":
        group = cls(lane, rank, key, job)
        group.is_single = True
        return group

    @property
    def name(self) -> tuple[str, str, int, str]:
        return self.lane.queue, self.lane.task, self.rank, self.key

    @property
    def capacity(self) -> int:
        if not self.limiters:
            return MAX_COST
        return min([each.capacity_for(self.lane) for each in self.limiters])

    @property
    def has_run_dry(self) -> bool:
        """Whether it has no more jobs of its present level."""
        if not self.locked:
            return self.exhausted
        return self.levels is not None and self.levels[self.locked[-1]] > self.level

    @property
    def is_held_by_key(self) -> bool:
        """Whether what holds it holds its key at every priority."""
        return any(
            each.reason not in _OF_ONE_RANK or (each.is_lasting and each.reason is HoldReason.ORDER)
            for each in self.limiters
            if each.scope[2] and each.capacity <= 0
        )

    def drop_to_level_of_next_job(self) -> bool:
        """False if that job is no younger, or there is none."""
        if not (self.levels and self.locked and self.has_run_dry):
            return False
        self.level = self.levels[self.locked[-1]]
        return True

    def opens_at(self, now: float) -> float:
        """No job of it can start before this."""
        times = [limiter.opens_at(now) for limiter in self.limiters]
        for limiter in self.limiters:
            if limiter.scope[2] and (waiter := limiter.has_refused(self.lane)):
                _, until = limiter.hold_on(self.lane, waiter.cost)
                times.append(until if until < math.inf else now)
        return max(times, default=now)

    def take(self, most: int) -> int:
        """Admit the next of the locked jobs through the limiters, and return how many."""
        ids = self.locked[: -most - 1 : -1]
        if (levels := self.levels) is not None:
            ids = list(takewhile(lambda job: levels[job] <= self.level, ids))
        if self.costs is not None:
            ids = self._admit_those_that_fit(ids, self.costs)
        if not ids:
            return 0
        for limiter in self.limiters:
            if not limiter.name:
                limiter.admit(ids)
            if limiter.line:
                limiter.line.leave(self.lane)
        del self.locked[-len(ids) :]
        self.taken += ids
        return len(ids)

    def _admit_those_that_fit(self, ids: list[int], costs: dict[int, Costs]) -> list[int]:
        own = [costs[job] for job in ids]
        named = {x: [each.get(x.name, 1) for each in own] for x in self.limiters if x.name}
        count = min([len(ids), *[x.count_fitting(self.lane, named[x]) for x in named]])
        if not count and ids:
            self.refuse_if_too_large(own[0], self.limiters)
        for limiter in named if count else ():
            limiter.admit(ids[:count], sum(named[limiter][:count]))
        return ids[:count]

    def refuse_if_too_large(self, costs: Costs, limiters: Iterable[Limiter]) -> None:
        """Close the limiters in which its next job does not fit."""
        lane = self.lane
        for limiter in limiters:
            if limiter.name and (cost := costs.get(limiter.name, 1)) > limiter.room_for(lane):
                place = limiter.line and limiter.line.place_of(lane)
                since = place.since if place else limiter.now
                limiter.refuse(Waiter(since, lane.queue, lane.task, self.rank, self.key, cost))


def take_in_order(groups: list[KeyGroup], most: int) -> int:
    """Take the first locked jobs of these groups together, as far as their order is known."""
    if len(groups) == 1:
        return groups[0].take(most)
    lifo = groups[0].lifo
    seen = sorted([job for group in groups for job in group.locked], reverse=lifo)[:most]
    if any(group.costs is not None for group in groups):
        seen = seen[:1]  # What this job costs decides whether the next can start.
    # Past the last job seen of a group, its next one might come first.
    ends = [seen[-1], *[group.locked[0] for group in groups if not group.exhausted]]
    last = max(ends) if lifo else min(ends)
    chosen = set(seen[: seen.index(last) + 1])
    counts = [len(chosen.intersection(group.locked)) for group in groups]
    return sum(group.take(count) for group, count in zip(groups, counts, strict=True) if count)
