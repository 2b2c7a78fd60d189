"""Who joins and who leaves the line at a limiter. `model/line.py` says what a place is worth.

At the end of a claim, each of the worker's lanes that a limiter still refuses is in its line: at
the back if it is new or has just been served. A lane leaves once it could have started a job, or
has none. A place is renewed only by a worker that serves the lane, so it lapses with that worker.
"""

import math
from collections.abc import Mapping, Sequence

from actors.model.limiter import Limiter, Scope
from actors.model.line import Contender, Line, Waiter
from actors.store.claim.groups import Lane
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.wakeups import Topic

# How long a reservation outlasts its limiter's opening. A worker with a free slot asks again well
# within the first. One without may have none for long, and must not keep others waiting.
_RESERVED_SECONDS, _RESERVED_WHILE_FULL = 1.2, 0.1
_LONGEST_HOLD = 2.0  # A worker looks again this soon at whatever is held.
_SOON = 1.0
# A job that needs two busy limits would never find both open. So for the last second of every
# five that it waits, it keeps the one while it waits for the other.
_CYCLE_SECONDS, _INSISTS_FOR = 5.0, 1.0


class Lines:
    def __init__(self, limiters: Limiters, request: ClaimRequest, lanes: Sequence[Lane]) -> None:
        self._tx = limiters.tx
        self._limiters = limiters
        self._request = request
        self._lanes = {(lane.queue, lane.task): lane for lane in lanes if lane.head}
        self._contenders: dict[Limiter, dict[Lane, list[Limiter]]] = {}
        self._is_contested: dict[str, bool] = {}
        self.examined: set[Lane] = set()
        """The lanes whose next jobs this claim has looked at."""

    def enter(self, lane: Lane, limiters: list[Limiter], among: list[Limiter]) -> None:
        """Note that a lane contends for some of its limiters, and bring their lines into force."""
        for limiter in among:
            if limiter in self._contenders:
                self._contenders[limiter][lane] = limiters
            elif self._keeps_line(limiter):
                self._contenders[limiter] = {lane: limiters}
                waiters = [x for x in limiter.usage.line if self._reserves(limiter, x)]
                # A queue's own order covers its tasks, as does a key's, unless workers differ.
                in_order = limiter.scope[2] or not limiter.scope[1]
                rule = self._is_of_same_claim if in_order else _never
                limiter.line = Line(waiters, limiter.capacity, rule, self._weight_of)

    def large_job_of(self, lane: Lane, limiters: list[Limiter]) -> Waiter | None:
        """The lane's job that a limiter has been saving up for, if any."""
        for limiter in limiters:
            if limiter.line and (place := limiter.line.place_of(lane)) and place.cost > 1:
                return place
        return None

    def update(self, taken: Mapping[tuple[str, str], int], *, has_free_slots: bool) -> bool:
        """Set the lines as they stand after this claim. True if that frees capacity at once."""
        if not self._contenders:
            return False
        now, has_freed = self._tx.now, False
        if not has_free_slots:  # Then a job may have been looked at, and just given no slot.
            self.examined.clear()
        back = max([now, *[x.since + 1e-6 for each in self._contenders for x in each.usage.line]])
        for limiter, contenders in self._contenders.items():
            assert limiter.line
            places = {(x.queue, x.task): x for x in limiter.usage.line}
            staying = {
                lane: self._place(limiter, lane, own, places, taken.get(lane[:2]), back)
                for lane, own in contenders.items()
            }
            for lane, place in staying.items():
                if not (place and place.reserves_until) and limiter.line.place_of(lane):
                    limiter.line.leave(lane)
                    has_freed |= limiter.capacity > 0
            new = [x for x in limiter.usage.line if self._is_kept_for_another(limiter, x, staying)]
            for lane, place in staying.items():
                # One that was refused only for the sake of a lane that has now left need not join.
                if place and ((lane.queue, lane.task) in places or limiter.capacity_for(lane) <= 0):
                    new.append(self._renewed(limiter, lane, place, has_free_slots))
            self._store(limiter, tuple(sorted(new)))
        return has_freed

    def _place(
        self,
        limiter: Limiter,
        lane: Lane,
        own: list[Limiter],
        places: Mapping[tuple[str, str], Waiter],
        taken: int | None,
        back: float,
    ) -> Waiter | None:
        """The lane's place in one line, with `reserves_until` as no more than a flag."""
        now, refused = self._tx.now, limiter.has_refused(lane)
        old = None if taken else places.get((lane.queue, lane.task))
        if taken and not refused and (limiter.scope[2] or taken >= lane.pending):
            return None
        large = old if old and old.cost > 1 and lane not in self.examined else None
        place = refused or large or Waiter(0.0, lane.queue, lane.task, lane.rank, "", 1)
        since = min([back, *self._since(lane, own)])
        served = places[lane[:2]].served if lane[:2] in places else 0.0
        if taken:
            lightest = min(self._weight_of(queue) for queue, _ in (*places, *self._lanes))
            served, turn = served + taken, self._weight_of(lane.queue) / lightest
            if served >= turn:
                since, served = back + 1e-6, served % turn
        holding = [x for x in own if x.capacity_for(lane) <= 0]
        if limiter not in holding and place.cost > limiter.room_for(lane):
            holding.append(limiter)
        if any(each not in self._contenders for each in holding):
            return None  # A pause, say, or the worker's own cap.
        if not holding:
            gives_up_at = place.gives_up_at or now + _SOON
            has_time = place.cost > 1 and now < gives_up_at
            return place._replace(reserves_until=1.0, gives_up_at=gives_up_at) if has_time else None
        others_open_soon = all(x.until < now + _SOON for x in holding if x is not limiter)
        are_shared = all(each.scope[0] for each in holding)  # As a task's own limits are not.
        into_cycle = max(now - since, 0.0) % _CYCLE_SECONDS
        insists = are_shared and into_cycle > _CYCLE_SECONDS - _INSISTS_FOR
        reserves = insists or (limiter in holding and (place.cost == 1 or others_open_soon))
        return Waiter(since, *place[1:6], reserves_until=float(reserves), served=served)

    def _weight_of(self, queue: str) -> int:
        return self._limiters.policy(queue).weight

    def _since(self, lane: Lane, own: list[Limiter]) -> list[float]:
        name = lane.queue, lane.task
        return [x.since for each in own for x in each.usage.line if (x.queue, x.task) == name]

    def _renewed(self, limiter: Limiter, lane: Lane, place: Waiter, has_slots: bool) -> Waiter:
        if not place.reserves_until:
            return place
        now, (_, opens_at) = self._tx.now, limiter.hold_on(lane, place.cost)
        opens_at = now if opens_at == math.inf else min(opens_at, now + _LONGEST_HOLD)
        seconds = _RESERVED_SECONDS if has_slots else _RESERVED_WHILE_FULL
        return place._replace(reserves_until=max(opens_at, now) + seconds)

    def _store(self, limiter: Limiter, line: tuple[Waiter, ...]) -> None:
        old, now = limiter.usage.line, self._tx.now
        if len(old) == len(line) and all(map(_is_as_good, old, line, [now] * len(old))):
            return
        limiter.usage.line = line
        self._limiters.lined_up.append(limiter)
        if limiter.capacity > 0 and {x[1:3] for x in old} - {x[1:3] for x in line}:
            self._tx.wakeups.add(Topic.READY)  # Another worker may have been standing back.

    def _keeps_line(self, limiter: Limiter) -> bool:
        if limiter.scope[2]:
            return bool(limiter.name) and self._has_rivals_for_keys(limiter.name)
        return limiter.scope in self._limiters.stored and bool(
            limiter.limits.rate or limiter.limits.cap
        )

    def _has_rivals_for_keys(self, limit: str) -> bool:
        """Whether jobs of one key may want this limit without meeting in one queue and claim."""
        if limit not in self._is_contested:
            tasks = self._limiters.tasks_under(Scope.of_limit(limit))
            queues = {queue for queue, task in self._lanes if task in tasks}
            serves_all = self._request.queues is None and all(
                task in self._request.tasks for task in tasks
            )
            self._is_contested[limit] = len(queues) > 1 or not serves_all
        return self._is_contested[limit]

    def _is_own(self, waiter: Waiter) -> bool:
        return self._request.serves(waiter.queue, waiter.task)

    def _reserves(self, limiter: Limiter, waiter: Waiter) -> bool:
        # We can see for ourselves whether a lane of ours is still waiting.
        if self._is_own(waiter) and (waiter.queue, waiter.task) not in self._lanes:
            return False
        is_checked = self._is_own(waiter) and not limiter.scope[2]
        return waiter.reserves_until > (0.0 if is_checked else self._tx.now)

    def _is_kept_for_another(
        self, limiter: Limiter, waiter: Waiter, judged: Mapping[Lane, object]
    ) -> bool:
        if self._lanes.get((waiter.queue, waiter.task)) in judged:
            return False
        if self._is_own(waiter) and not limiter.scope[2]:
            return False
        return max(waiter.reserves_until, waiter.since) + _CYCLE_SECONDS > self._tx.now

    def _is_of_same_claim(self, waiter: Waiter, lane: Contender) -> bool:
        return waiter.queue == lane.queue and waiter.cost == 1 and self._is_own(waiter)


def _never(waiter: Waiter, lane: Contender) -> bool:
    return False


def _is_as_good(old: Waiter, new: Waiter, now: float) -> bool:
    """Whether a stored place can be left as it is, which spares a write."""
    if old[1:6] != new[1:6] or old[7:] != new[7:]:
        return False
    if not (old.reserves_until and new.reserves_until):
        return old.reserves_until == new.reserves_until
    return 0.6 < (old.reserves_until - now) / (new.reserves_until - now) < 2
