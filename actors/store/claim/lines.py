"""Who joins and who leaves the line at a limiter. `model/line.py` says what a place is worth.

At the end of a claim, each of the worker's lanes that a limiter still refuses is in its line: at
the back if it is new or has just been served. A lane leaves once it could have started a job, or
has none. A place is renewed only by a worker that serves the lane, so it lapses with that worker.

Under a cap of 100, `mail` runs jobs that cost 10, and `backup` has one that costs 80:

1. With 30 free, `backup` is refused. It joins the line, and its place reserves 80.
2. `mail` is refused that room, and joins behind it. Its running jobs end one by one.
3. With 80 free, `backup` starts and leaves. `mail` is first in line.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial

from actors.model import line
from actors.model.limiter import Limiter, Scope
from actors.model.line import Line, Waiter
from actors.store.claim.groups import Group, Lane, LaneName
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters

# How long a reservation outlasts its limiter's opening. A worker with a free slot asks again well
# within the first. One without may have none for long, and must not keep others waiting.
_RESERVED_SECONDS, _RESERVED_WHILE_FULL = 1.2, 0.1
_LONGEST_HOLD = 2.0  # A worker looks again this soon at whatever is held.
_SOON = 1.0
# A job that needs two busy limits would never find both open. So for the last second of every
# five that it waits, it keeps the one while it waits for the other.
_CYCLE_SECONDS, _INSISTS_FOR = 5.0, 1.0
_INSTANT = 1e-6  # Between one place and the next.


class Contender:
    """A lane, during one claim."""

    started = 0
    is_examined = False
    """Whether the claim has looked at its next job."""

    def __init__(self, lane: Lane, limiters: list[Limiter]) -> None:
        self.lane, self.queue, self.task = lane, lane.queue, lane.task
        self.limiters = limiters

    @cached_property
    def rank(self) -> int:
        return self.lane.rank


def large_places(lane: Contender) -> list[Waiter]:
    places = [
        x for limiter in lane.limiters for x in limiter.usage.line if x.lane == lane.lane.name
    ]
    return [place for place in places if place.cost > 1 and place.reserves_until]


def saved_for(lane: Contender) -> Group | None:
    """The group of the lane's job that a limiter has been saving up for, if it is in view."""
    for place in large_places(lane):
        if window := lane.lane.windows.get(place.rank):
            return window.groups.get(place.key)
    return None


class Lines:
    """The lines at the limiters of one claim. No line is kept at the `suspended` named limits."""

    def __init__(
        self,
        limiters: Limiters,
        request: ClaimRequest,
        lanes: Iterable[Lane],
        suspended: Collection[str] = (),
    ) -> None:
        self._policies = limiters.policies
        self._now = limiters.now
        self._request = request
        self._lanes = {lane.name: lane for lane in lanes}
        self._suspended = suspended
        # For each limiter that keeps a line, the lanes that want it, each with all its limiters.
        self._contenders: dict[Limiter, dict[Contender, list[Limiter]]] = {}
        self._queues_of_rivals: dict[str, list[str] | None] = {}

    # While the claim chooses

    def enter(self, lane: Contender, limiters: list[Limiter], among: list[Limiter]) -> list[Lane]:
        """Note that a lane contends for some of its limiters, and bring their lines into force.

        Returns the worker's other lanes that stand in those lines, which must be entered too.
        """
        rivals = []
        for limiter in among:
            if limiter in self._contenders:
                self._contenders[limiter][lane] = limiters
            elif self._keeps_line(limiter):
                self._contenders[limiter] = {lane: limiters}
                if not (limiter.usage.line or limiter.name):
                    continue
                waiters = [x for x in limiter.usage.line if self._is_in_force(limiter, x)]
                # A queue's own order covers its tasks, as does a key's, unless workers differ.
                _, task, key = limiter.scope
                rule = self._is_of_same_claim if key or not task else self._is_ordered_by_age
                limiter.line = Line(waiters, limiter.capacity, rule, self._weight_of)
                rivals += [self._lanes[x.lane] for x in limiter.usage.line if x.lane in self._lanes]
        return rivals

    def _keeps_line(self, limiter: Limiter) -> bool:
        if limiter.name in self._suspended:
            return False
        if not _is_of_key(limiter):
            return bool(limiter.limits.rate or limiter.limits.cap) and any(limiter.scope)
        if not limiter.name:
            return False
        # In one queue a claim takes a key's jobs in order, so only a large job needs a line.
        if (queues := self._rivals_for_keys(limiter.name)) is None:
            return True
        return len(queues) > 1 and (bool(limiter.usage.line) or limiter.is_partly_used)

    def _rivals_for_keys(self, limit: str) -> list[str] | None:
        """The queue of each lane under a named limit. None if they do not all meet in one."""
        if limit not in self._queues_of_rivals:
            tasks, request = self._policies.tasks_under(Scope.of_limit(limit)), self._request
            queues = [queue for queue, task in self._lanes if task in tasks]
            serves_all = request.queues is None and all(task in request.tasks for task in tasks)
            self._queues_of_rivals[limit] = queues if serves_all and len(set(queues)) <= 1 else None
        return self._queues_of_rivals[limit]

    def _is_in_force(self, limiter: Limiter, waiter: Waiter) -> bool:
        if self._is_own(waiter):  # We can see for ourselves whether it is still waiting.
            if waiter.lane not in self._lanes:
                return False
            if not _is_of_key(limiter):
                return waiter.reserves_until > 0
        return waiter.reserves_until > self._now

    def _is_own(self, waiter: Waiter) -> bool:
        return self._request.serves(waiter.queue, waiter.task)

    def _is_of_same_claim(self, waiter: Waiter, lane: line.Contender) -> bool:
        return waiter.queue == lane.queue and waiter.cost == 1 and self._is_own(waiter)

    def _is_ordered_by_age(self, waiter: Waiter, lane: line.Contender) -> bool:
        """A line knows only the priorities that were given, and not what ageing has added."""
        if waiter.rank == lane.rank or not self._policies.of(lane.queue).ageing:
            return False
        return self._is_of_same_claim(waiter, lane)

    def _weight_of(self, queue: str) -> int:
        return self._policies.of(queue).weight

    # After it has chosen, and the outlook has moved on

    def update(self, *, has_free_slots: bool) -> None:
        """Set the lines as they stand after this claim."""
        busy = [x for x in self._contenders if x.usage.line or x.refused or x.capacity <= 0]
        if not (busy and self._lanes):
            return
        behind = [waiter.since + _INSTANT for limiter in busy for waiter in limiter.usage.line]
        back = max([self._now, *behind])
        for limiter in busy:
            stored = {waiter.lane: waiter for waiter in limiter.usage.line}
            places = {
                lane: self._place(limiter, lane, stored, back, has_free_slots)
                for lane in self._contenders[limiter]
            }
            for lane, place in places.items():
                if limiter.line and not (place and place.reserves_until):
                    limiter.line.leave(lane)
            waiters = [x for x in stored.values() if self._is_kept_for_another(limiter, x)]
            for lane, place in places.items():
                # One that was refused only for the sake of a lane that has now left need not join.
                if place and (place.lane in stored or limiter.capacity_for(lane) <= 0):
                    waiters.append(place)
            meet_in_one_queue = _is_of_key(limiter) and self._rivals_for_keys(limiter.name)
            if meet_in_one_queue and all(each.cost == 1 for each in waiters):
                waiters = []
            old, new = limiter.usage.line, tuple(sorted(waiters))
            if len(old) != len(new) or not all(map(partial(_is_as_good, self._now), old, new)):
                limiter.usage.line, limiter.changed = new, True

    def _place(
        self,
        limiter: Limiter,
        lane: Contender,
        stored: Mapping[LaneName, Waiter],
        back: float,
        has_free_slots: bool,
    ) -> Waiter | None:
        """A lane's place in one line, if any."""
        now, own, taken = self._now, self._contenders[limiter][lane], lane.started
        old, job = stored.get(lane.lane.name), limiter.has_refused(lane)
        if not job and ((taken and _is_of_key(limiter)) or not lane.lane.has_jobs):
            return None
        # With no slot left, a job may have been looked at and just not been given one.
        has_been_tried = job or taken or (lane.is_examined and has_free_slots)
        if old and old.cost > 1 and not has_been_tried:
            job = old  # For all that this claim knows, the large job is still next.
        job = job or Waiter(0.0, lane.queue, lane.task, lane.rank, key="", cost=1)

        holding = [each for each in own if each.capacity_for(lane) <= 0]
        if limiter not in holding and job.cost > limiter.room_for(lane):
            holding.append(limiter)
        if any(each not in self._contenders for each in holding):
            return None  # A pause, say, or the worker's own cap.
        if not holding:  # It fits, and lacks only a slot. A large job keeps its room a little.
            gives_up_at = job.gives_up_at or now + _SOON
            if job.cost == 1 or not now < gives_up_at <= now + _SOON:
                return None
            return self._reserving(limiter, job._replace(gives_up_at=gives_up_at), has_free_slots)

        # A lane has been waiting for as long in each of its lines.
        since = min(
            [back, *[x.since for each in own for x in each.usage.line if x.lane == job.lane]]
        )
        served = old.served if old else 0.0
        if taken:
            lightest = min(map(self._weight_of, {queue for queue, _ in (*stored, *self._lanes)}))
            served, turn = served + taken, self._weight_of(lane.queue) / lightest
            if served >= turn:
                since, served = back + _INSTANT, served % turn
        waiter = job._replace(since=since, reserves_until=0.0, gives_up_at=0.0, served=served)
        reserves = self._is_to_reserve(limiter, waiter, holding)
        return self._reserving(limiter, waiter, has_free_slots) if reserves else waiter

    def _is_to_reserve(self, limiter: Limiter, waiter: Waiter, holding: list[Limiter]) -> bool:
        """Room that is reserved for a job which something else holds would stand idle."""
        others_open_soon = all(x.until < self._now + _SOON for x in holding if x is not limiter)
        if limiter in holding and (waiter.cost == 1 or others_open_soon):
            return True
        are_shared = all(Scope(*x.scope).queue for x in holding)  # A task's own limits are not.
        into_cycle = max(self._now - waiter.since, 0.0) % _CYCLE_SECONDS
        return are_shared and into_cycle > _CYCLE_SECONDS - _INSISTS_FOR

    def _reserving(self, limiter: Limiter, waiter: Waiter, has_free_slots: bool) -> Waiter:
        now, (_, opens_at) = self._now, limiter.hold_on(waiter, waiter.cost)
        opens_at = now if opens_at == math.inf else min(opens_at, now + _LONGEST_HOLD)
        lasts = _RESERVED_SECONDS if has_free_slots else _RESERVED_WHILE_FULL
        return waiter._replace(reserves_until=max(opens_at, now) + lasts)

    def _is_kept_for_another(self, limiter: Limiter, waiter: Waiter) -> bool:
        """Whether it is a recent place that this claim cannot judge."""
        if any(each.lane.name == waiter.lane for each in self._contenders[limiter]):
            return False
        if self._is_own(waiter) and not _is_of_key(limiter):
            return False
        return max(waiter.reserves_until, waiter.since) + _CYCLE_SECONDS > self._now


def _is_of_key(limiter: Limiter) -> bool:
    return bool(limiter.scope[2])


def _is_as_good(now: float, old: Waiter, new: Waiter) -> bool:
    """Whether a stored place can be left as it is, which spares a write."""
    if old._replace(since=new.since, reserves_until=new.reserves_until) != new:
        return False
    if not (old.reserves_until and new.reserves_until):
        return old.reserves_until == new.reserves_until
    left, wanted = old.reserves_until - now, new.reserves_until - now
    return 0.6 * wanted < left < 2 * wanted
