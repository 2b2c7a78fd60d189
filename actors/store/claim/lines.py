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
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from actors.model.limiter import NAMED, Limiter, Scope
from actors.model.line import Contender, Line, Waiter
from actors.store import workers
from actors.store.claim.groups import Lane
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation
from actors.store.wakeups import Topic

# How long a reservation outlasts its limiter's opening. A worker with a free slot asks again well
# within the first. One without may have none for long, and must not keep others waiting.
_RESERVED_SECONDS, _RESERVED_WHILE_FULL = 1.2, 0.1
_LONGEST_HOLD = 2.0  # A worker looks again this soon at whatever is held.
_SOON = 1.0
# A job that needs two busy limits would never find both open. So for the last second of every
# five that it waits, it keeps the one while it waits for the other.
_CYCLE_SECONDS, _INSISTS_FOR = 5.0, 1.0
_INSTANT = 1e-6  # Between one place and the next.

_TASKS = "SELECT DISTINCT task FROM actors_jobs WHERE id IN :ids AND state = 'running'"

_LaneName = tuple[str, str]


class _Rivals(Enum):
    """Where the lanes are that may want one key of a named limit."""

    NONE = auto()
    IN_ONE_QUEUE = auto()  # One claim takes them in order, so only a large job needs a line.
    APART = auto()


class _Place(NamedTuple):
    waiter: Waiter
    reserves: bool


class Lines:
    """The lines at the limiters of one claim."""

    def __init__(self, limiters: Limiters, request: ClaimRequest, lanes: Sequence[Lane]) -> None:
        self._tx = limiters.tx
        self._limiters = limiters
        self._request = request
        self._lanes = {
            (lane.queue, lane.task): lane
            for lane in lanes
            if lane.head or (lane.has_suspects and request.takes_suspect)
        }
        # For each limiter with a line, the lanes that want it, each with all its limiters.
        self._contenders: dict[Limiter, dict[Lane, list[Limiter]]] = {}
        self._rivals: dict[str, _Rivals] = {}
        self._suspended: Collection[str] = ()  # Named limits.
        self.examined: set[Lane] = set()
        """The lanes whose next jobs this claim has looked at."""

    # Before the claim chooses

    def suspend_behind_waiting_handlers(self, known: Iterable[int] = ()) -> Operation[bool]:
        """Keep no line at a named cap under which a handler awaits another job. True if any.

        Saving up for a large job could keep the awaited one out, and then none of the three would
        ever end. `known` are the ids of such handlers that no heartbeat may have told of yet.
        """
        if not (caps := self._named_caps()):
            return False
        live = yield from workers.find_live(self._tx)
        if waiting := {*known, *(job for worker in live for job in worker.waits.awaited)}:
            tasks = [task for (task,) in (yield _TASKS, {"ids": waiting})]
            self._suspended = caps & self._limits_listed_by(tasks)
        return bool(self._suspended)

    def _named_caps(self) -> set[str]:
        names = self._limits_listed_by(task for _, task in self._lanes)
        policies = {name: self._limiters.policy(NAMED, name) for name in names}
        return {
            name
            for name, x in policies.items()
            if x.limits.cap or x.per_key.cap or x.has_key_overrides
        }

    def _limits_listed_by(self, tasks: Iterable[str]) -> set[str]:
        return {name for task in tasks for name in self._limiters.named_limits_of(task)}

    # While it chooses

    def enter(self, lane: Lane, limiters: list[Limiter], among: list[Limiter]) -> None:
        """Note that a lane contends for some of its limiters, and bring their lines into force."""
        for limiter in among:
            if limiter in self._contenders:
                self._contenders[limiter][lane] = limiters
            elif self._keeps_line(limiter):
                self._contenders[limiter] = {lane: limiters}
                waiters = [x for x in limiter.usage.line if self._is_in_force(limiter, x)]
                # A queue's own order covers its tasks, as does a key's, unless workers differ.
                _, task, key = limiter.scope
                rule = self._is_of_same_claim if key or not task else self._is_ordered_by_age
                limiter.line = Line(waiters, limiter.capacity, rule, self._weight_of)

    def large_job_of(self, lane: Lane, limiters: list[Limiter]) -> Waiter | None:
        """The lane's job that a limiter has been saving up for, if any."""
        for limiter in limiters:
            if limiter.line and (place := limiter.line.place_of(lane)) and place.cost > 1:
                return place
        return None

    def _keeps_line(self, limiter: Limiter) -> bool:
        if limiter.name in self._suspended:
            return False
        if not _is_of_key(limiter):
            is_bounded = bool(limiter.limits.rate or limiter.limits.cap)
            return is_bounded and limiter.scope in self._limiters.stored
        if not limiter.name:
            return False
        rivals = self._rivals_for_keys(limiter.name)
        if rivals is _Rivals.IN_ONE_QUEUE:
            return bool(limiter.usage.line) or limiter.is_partly_used
        return rivals is _Rivals.APART

    def _rivals_for_keys(self, limit: str) -> _Rivals:
        if limit not in self._rivals:
            tasks = self._limiters.tasks_under(Scope.of_limit(limit))
            queues = [queue for queue, task in self._lanes if task in tasks]
            serves_all = self._request.queues is None and all(
                task in self._request.tasks for task in tasks
            )
            if len(set(queues)) > 1 or not serves_all:
                self._rivals[limit] = _Rivals.APART
            else:
                self._rivals[limit] = _Rivals.IN_ONE_QUEUE if len(queues) > 1 else _Rivals.NONE
        return self._rivals[limit]

    def _is_in_force(self, limiter: Limiter, waiter: Waiter) -> bool:
        if self._is_own(waiter):  # We can see for ourselves whether it is still waiting.
            if waiter.lane not in self._lanes:
                return False
            if not _is_of_key(limiter):
                return waiter.reserves_until > 0
        return waiter.reserves_until > self._tx.now

    def _is_own(self, waiter: Waiter) -> bool:
        return self._request.serves(waiter.queue, waiter.task)

    def _is_of_same_claim(self, waiter: Waiter, lane: Contender) -> bool:
        return waiter.queue == lane.queue and waiter.cost == 1 and self._is_own(waiter)

    def _is_ordered_by_age(self, waiter: Waiter, lane: Contender) -> bool:
        """A line knows only the priorities that were given, and not what ageing has added."""
        if waiter.rank == lane.rank or not self._limiters.policy(lane.queue).ageing:
            return False
        return self._is_of_same_claim(waiter, lane)

    def _weight_of(self, queue: str) -> int:
        return self._limiters.policy(queue).weight

    # After it has taken its jobs

    def update(self, taken: Mapping[_LaneName, int], *, has_free_slots: bool) -> bool:
        """Set the lines as they stand after this claim. True if that frees capacity at once."""
        if not (self._contenders and self._lanes):
            return False
        if not has_free_slots:  # Then a job may have been looked at, and just given no slot.
            self.examined.clear()
        behind = [x.since + _INSTANT for limiter in self._contenders for x in limiter.usage.line]
        back, has_freed = max([self._tx.now, *behind]), False
        for limiter, contenders in self._contenders.items():
            assert limiter.line
            stored = {waiter.lane: waiter for waiter in limiter.usage.line}
            places = {
                lane: self._place(
                    limiter, lane, stored, taken.get((lane.queue, lane.task), 0), back
                )
                for lane in contenders
            }
            for lane, place in places.items():
                if not (place and place.reserves) and limiter.line.place_of(lane):
                    limiter.line.leave(lane)
                    has_freed |= limiter.capacity > 0
            line = [x for x in stored.values() if self._is_kept_for_another(limiter, x)]
            for lane, place in places.items():
                # One that was refused only for the sake of a lane that has now left need not join.
                if place and (place.waiter.lane in stored or limiter.capacity_for(lane) <= 0):
                    until = self._reserved_until(limiter, place, has_free_slots)
                    line.append(place.waiter._replace(reserves_until=until))
            meet_in_one_queue = self._rivals.get(limiter.name) is _Rivals.IN_ONE_QUEUE
            if meet_in_one_queue and _is_of_key(limiter) and all(x.cost == 1 for x in line):
                line = []
            self._store(limiter, tuple(sorted(line)))
        return has_freed

    def _place(
        self,
        limiter: Limiter,
        lane: Lane,
        stored: Mapping[_LaneName, Waiter],
        taken: int,
        back: float,
    ) -> _Place | None:
        """A lane's place in one line, if any, now that it has started `taken` jobs."""
        now, own = self._tx.now, self._contenders[limiter][lane]
        old, job = stored.get((lane.queue, lane.task)), limiter.has_refused(lane)
        if taken and not job and (_is_of_key(limiter) or taken >= lane.pending):
            return None
        if not (job or taken) and old and old.cost > 1 and lane not in self.examined:
            job = old  # For all that this claim knows, the large job is still next.
        job = job or Waiter(0.0, lane.queue, lane.task, lane.rank, key="", cost=1)

        holding = [each for each in own if each.capacity_for(lane) <= 0]
        if limiter not in holding and job.cost > limiter.room_for(lane):
            holding.append(limiter)
        if any(each not in self._contenders for each in holding):
            return None  # A pause, say, or the worker's own cap.
        if not holding:  # It fits, and lacks only a slot. A large job keeps its room a little.
            gives_up_at = job.gives_up_at or now + _SOON
            has_time = job.cost > 1 and now < gives_up_at
            return _Place(job._replace(gives_up_at=gives_up_at), True) if has_time else None

        # A lane has been waiting for as long in each of its lines.
        since = min(
            [back, *[x.since for each in own for x in each.usage.line if x.lane == job.lane]]
        )
        served = old.served if old else 0.0
        if taken:
            lightest = min(self._weight_of(queue) for queue, _ in (*stored, *self._lanes))
            served, turn = served + taken, self._weight_of(lane.queue) / lightest
            if served >= turn:
                since, served = back + _INSTANT, served % turn
        waiter = job._replace(since=since, gives_up_at=0.0, served=served)
        return _Place(waiter, self._is_to_reserve(limiter, waiter, holding))

    def _is_to_reserve(self, limiter: Limiter, waiter: Waiter, holding: list[Limiter]) -> bool:
        """Room that is reserved for a job which something else holds would stand idle."""
        now = self._tx.now
        others_open_soon = all(x.until < now + _SOON for x in holding if x is not limiter)
        if limiter in holding and (waiter.cost == 1 or others_open_soon):
            return True
        are_shared = all(Scope(*x.scope).queue for x in holding)  # A task's own limits are not.
        into_cycle = max(now - waiter.since, 0.0) % _CYCLE_SECONDS
        return are_shared and into_cycle > _CYCLE_SECONDS - _INSISTS_FOR

    def _reserved_until(self, limiter: Limiter, place: _Place, has_free_slots: bool) -> float:
        if not place.reserves:
            return 0.0
        now, (_, opens_at) = self._tx.now, limiter.hold_on(place.waiter, place.waiter.cost)
        opens_at = now if opens_at == math.inf else min(opens_at, now + _LONGEST_HOLD)
        return max(opens_at, now) + (_RESERVED_SECONDS if has_free_slots else _RESERVED_WHILE_FULL)

    def _is_kept_for_another(self, limiter: Limiter, waiter: Waiter) -> bool:
        """Whether it is a recent place that this claim cannot judge."""
        if self._lanes.get(waiter.lane) in self._contenders[limiter]:
            return False
        if self._is_own(waiter) and not _is_of_key(limiter):
            return False
        return max(waiter.reserves_until, waiter.since) + _CYCLE_SECONDS > self._tx.now

    def _store(self, limiter: Limiter, line: tuple[Waiter, ...]) -> None:
        old, now = limiter.usage.line, self._tx.now
        if len(old) == len(line) and all(map(_is_as_good, old, line, [now] * len(old))):
            return
        limiter.usage.line = line
        self._limiters.lined_up.append(limiter)
        if limiter.capacity > 0 and {x.lane for x in old} - {x.lane for x in line}:
            self._tx.wakeups.add(Topic.READY)  # Another worker may have been standing back.


def _is_of_key(limiter: Limiter) -> bool:
    _, _, key = limiter.scope
    return bool(key)


def _is_as_good(old: Waiter, new: Waiter, now: float) -> bool:
    """Whether a stored place can be left as it is, which spares a write."""
    if old._replace(since=new.since, reserves_until=new.reserves_until) != new:
        return False
    if not (old.reserves_until and new.reserves_until):
        return old.reserves_until == new.reserves_until
    return 0.6 < (old.reserves_until - now) / (new.reserves_until - now) < 2
