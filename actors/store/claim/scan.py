"""Scanning a lane for the key groups that are open: those whose limiters all have capacity."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from actors.model.limiter import Limiter, Scope
from actors.store.claim import ready_index
from actors.store.claim.fairness import Fairness
from actors.store.claim.held_keys import MANY_KEYS
from actors.store.claim.ready_index import KeyGroup, Lane, Position
from actors.store.claim.request import ClaimRequest
from actors.store.limits import Limiters
from actors.store.sql.operation import Operation


class SortedGroups(NamedTuple):
    open: list[KeyGroup]
    held: list[KeyGroup]


class Scan:
    def __init__(self, limiters: Limiters, request: ClaimRequest, fairness: Fairness) -> None:
        self.holds: dict[Scope, float] = {}
        """The scopes that were found held, and the seconds until each may open."""
        self._tx = limiters.tx
        self._limiters = limiters
        self._fairness = fairness
        self._max_rank = request.max_rank
        self._local: dict[str, list[Limiter]] = {}
        for cap, capacity in request.local_capacity.items():
            limiter = Limiter.with_capacity(Scope(), capacity)
            for task in cap.tasks:
                self._local.setdefault(task, []).append(limiter)
        self._passed_over: set[tuple[str, str, int, str]] = set()

    def limiters_of(self, lane: Lane) -> list[Limiter]:
        stored = self._limiters.of_lane(lane.queue, lane.task)
        return stored + self._local[lane.task] if lane.task in self._local else stored

    def is_open(self, limiters: list[Limiter]) -> bool:
        """Whether all have capacity. For one that has none, note when to look again."""
        is_open = True
        for limiter in limiters:
            if limiter.capacity <= 0:
                is_open = False
                if limiter.until < math.inf:
                    self.holds[Scope(*limiter.scope)] = limiter.until - self._tx.now
        return is_open

    def pass_over(self, groups: Iterable[KeyGroup]) -> None:
        """Count these groups as held from now on, since any jobs left in them cannot be taken."""
        self._passed_over.update(group.name for group in groups)

    def sort_out(self, lane: Lane, groups: list[KeyGroup]) -> Operation[SortedGroups]:
        """Give the groups their limiters, and so tell the open from the held."""
        of_lane, result = self.limiters_of(lane), SortedGroups([], [])
        if keys := [group.key for group in groups if group.key]:
            yield from self._limiters.read_keys(lane.task, keys)
        for group in groups:
            group.limiters = of_lane + self._limiters.of_key(lane.queue, lane.task, group.key)
            passed_over = self._passed_over and group.name in self._passed_over
            is_open = self.is_open(group.limiters) and not passed_over
            (result.open if is_open else result.held).append(group)
        return result

    def open_groups(self, lane: Lane, wanted: int) -> Operation[list[KeyGroup]]:
        """The lane's next `wanted` open groups, in the order of their turns."""
        tx, cache = self._tx, self._fairness.held_keys
        if not lane.has_more_groups:
            found = yield from self.sort_out(lane, [lane.first_group()])
        elif known := (yield from cache.recall(tx, lane)):
            found, _ = yield from self._go_round(lane, wanted, known.walk)
            known.set_aside(found.held, tx.now)
            key, look_at = known.next_look()
            self.holds[Scope(lane.queue, lane.task, key)] = look_at - tx.now
        else:
            found, saw_all = yield from self._go_round(lane, wanted, ready_index.walk)
            if saw_all:
                cache.remember(lane, found.open, found.held, tx.now)
        return found.open[:wanted]

    def _go_round(
        self, lane: Lane, wanted: int, walk: Callable[..., Operation[list[KeyGroup]]]
    ) -> Operation[tuple[SortedGroups, bool]]:
        """Groups in turn until enough are open, and whether that took all there are."""
        found = SortedGroups([], [])
        last_keys = self._fairness.last_keys(lane)
        for after, end in ready_index.stretches_in_turn(last_keys, self._max_rank):
            has_more = not end.is_before(lane.rank, lane.key)
            while has_more and len(found.open) < wanted:
                # The more are held, the longer the stride.
                steps = min(wanted - len(found.open) + len(found.held), 5000)
                walked = yield from walk(self._tx, lane, after, end, steps)
                some = yield from self.sort_out(lane, walked)
                found.open.extend(some.open)
                found.held.extend(some.held)
                if len(found.held) > MANY_KEYS:  # Going on will spare later claims the walk.
                    wanted = max(wanted, len(found.held) // 8)
                if has_more := len(walked) == steps:
                    after = Position(walked[-1].rank, walked[-1].key)
        return found, len(found.open) < wanted
