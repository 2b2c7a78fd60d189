"""The line at a limiter. Without it, whoever asks first when a limit opens would always win.

A lane whose job is refused joins the line, and room is kept for that job from all who are behind
it. Once it is served, the lane goes to the back. Only a worker that tries the job again renews
that room, so it lapses with the worker.

Under a cap of 100, `mail` runs jobs that cost 10, and `backup` has one that costs 80:

1. With 30 free, `backup` is refused. It joins the line, and 80 are kept for it.
2. `mail` is refused that room, and joins behind it. Its running jobs end one by one.
3. With 80 free, `backup` starts. `mail` is first in line.
"""

import math
from collections.abc import Collection, Sequence

from actors.model.limit import MAX_COST, Costs
from actors.model.limiter import HoldReason, Limiter, Refusal, Scope, Waiter
from actors.store.claim.groups import Group, Lane
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters

# How long room is kept past its limiter's opening. A worker with a free slot asks again well within
# the first. One without may have none for long, and must not keep others waiting.
_KEPT_SECONDS, _KEPT_WHILE_FULL = 1.2, 0.1
_LONGEST_HOLD = 2.0  # A worker looks again this soon at whatever is held.
_SOON = 1.0
# A job that needs two busy limits would never find both open. So for the last second of every
# five that it waits, it keeps the one while it waits for the other.
_CYCLE_SECONDS, _INSISTS_FOR = 5.0, 1.0
_INSTANT = 1e-6  # Between one place and the next.
_FOR_LACK_OF_ROOM = HoldReason.CAP, HoldReason.RATE, HoldReason.TURN


class Lines:
    """Those of one claim. The `suspended` named limits keep room for nobody."""

    def __init__(self, request: ClaimRequest, limiters: Limiters, suspended: Collection[str]):
        self._request = request
        self._policies, self._now = limiters.policies, limiters.now
        self._suspended = suspended
        self._served: dict[Limiter, set[Lane]] = {}  # It has every limiter that may have changed.
        self._rivals: dict[str, list[str] | None] = {}

    def kept_from(self, group: Group, limiter: Limiter) -> int:
        """How much of a limiter's room the group must leave to those who are ahead of it."""
        if not limiter.line or limiter.capacity <= 0:
            return 0
        lane, own = group.lane, limiter.line.get(group.lane.name)
        others = [x for x in self._in_force(limiter) if not _is_for(x, group)]
        # Priority comes before turns: of one queue's lanes, only the most urgent count.
        best = {lane.queue: group.rank}
        for each in others:
            best[each.queue] = min(best.get(each.queue, each.rank), each.rank)
        ahead = [x for x in others if x.rank == best[x.queue]]
        if own and group.rank == best[lane.queue]:  # Names settle a tie, or both would wait.
            ahead = [x for x in ahead if (x.since, x.lane) <= (own.since, own.lane)]
        ahead = [x for x in ahead if not self._is_in_order_anyway(x, group, limiter)]
        # A lane that this claim can serve has all of its opening, so turns are even at any rate.
        if ahead and self._is_own(min(ahead)) and not self._served.get(limiter):
            return MAX_COST
        return sum([each.cost for each in ahead])

    def refusals(self, group: Group, limiters: Sequence[Limiter], costs: Costs) -> list[Refusal]:
        """What these say to a job of the group that has these costs."""
        found = [x.refusal(costs.get(x.name, 1), self.kept_from(group, x)) for x in limiters]
        return list(filter(None, found))

    def saved_for(self, lane: Lane, limiters: Sequence[Limiter]) -> Group | None:
        """The lane's group for whose next job one of these keeps room, if it is in view."""
        for limiter in limiters:
            place = limiter.line.get(lane.name)
            if place and place.key is not None and place.kept_until > self._now:
                window = lane.windows.get(place.rank)
                return window.groups.get(place.key) if window else None
        return None

    def note_start(self, group: Group, limiter: Limiter) -> None:
        lane, line, served = group.lane, limiter.line, self._served.setdefault(limiter, set())
        if (place := line.get(lane.name)) and _is_for(place, group) and lane not in served:
            lightest = min([self._policies.of(queue).weight for queue, _ in line])
            since, claims = place.since, place.claims + 1
            if claims >= (turn := self._policies.of(lane.queue).weight / lightest):
                since, claims = self._back_of([limiter]), claims % turn
            line[lane.name] = place._replace(since=since, claims=claims, kept_until=0.0)
        served.add(lane)

    def note_refusal(self, group: Group, costs: Costs, limiters: list[Limiter]) -> list[Refusal]:
        """Give the group's next job its lane's place in each line."""
        lane, now, refusals = group.lane, self._now, self.refusals(group, limiters, costs)
        lined = [x for x in limiters if x.keeps_line]
        # It has been waiting as long in each line, so that two lanes cannot wait for each other.
        places = {x: x.line[lane.name] for x in lined if lane.name in x.line}
        since = min([x.since for x in places.values()] or [self._back_of(lined)])
        # A task's own limits have no queue, and no other task uses them up.
        may_insist = all(x.reason in _FOR_LACK_OF_ROOM and x.limiter.scope[0] for x in refusals)
        insists = (
            may_insist and max(now - since, 0) % _CYCLE_SECONDS > _CYCLE_SECONDS - _INSISTS_FOR
        )
        for limiter in lined:
            self._served.setdefault(limiter, set())
            old = places.get(limiter)
            is_taken = old and (
                old is not limiter.usage.line.get(lane.name) or not _is_for(old, group)
            )
            if old and is_taken and old.kept_until > now and old.rank <= group.rank:
                continue  # Another of the lane's jobs has the place.
            # Room that is kept for a job which something else holds would stand idle.
            own = [x for x in refusals if x.limiter is limiter and x.reason in _FOR_LACK_OF_ROOM]
            is_last_to_open = own and all(x in own or x.until < now + _SOON for x in refusals)
            opens_at = own[0].until if own and own[0].until < math.inf else now
            until = min(max(opens_at, now), now + _LONGEST_HOLD) + _KEPT_SECONDS
            cost = max(costs.get(limiter.name, 1), 1)
            key = None if cost == 1 and (is_last_to_open or not insists) else group.key
            kept_until = until if is_last_to_open or insists else 0.0
            claims = old.claims if old else 0.0
            place = Waiter(since, *lane.name, group.rank, key, cost, kept_until, claims)
            limiter.line = {**limiter.line, lane.name: place}
        return refusals

    def store(self, *, has_free_slots: bool) -> None:
        for limiter in self._served:
            line, is_closed = [], limiter.capacity <= 0
            for place in limiter.line.values():
                if place is limiter.usage.line.get(place.lane):
                    if self._is_own(place) and not is_closed:  # It has not used its turn.
                        place = place._replace(kept_until=0.0)
                elif place.kept_until and not has_free_slots:
                    until = place.kept_until - _KEPT_SECONDS + _KEPT_WHILE_FULL
                    place = place._replace(kept_until=until)
                line.append(place)
            is_busy = is_closed or any(x.kept_until > self._now for x in line)
            limiter.store_line(line if is_busy and self._has_rivals(limiter, line) else [])

    def _in_force(self, limiter: Limiter) -> list[Waiter]:
        places = () if limiter.name in self._suspended else limiter.line.values()
        return [x for x in places if x.kept_until > (0.0 if self._is_own(x) else self._now)]

    def _is_own(self, place: Waiter) -> bool:
        """Whether this very claim can use the turn, or else see that it is not wanted."""
        is_in_view = place.lane in self._request.outlook.lanes
        return place.key is None and is_in_view and self._request.serves(*place.lane)

    def _is_in_order_anyway(self, place: Waiter, group: Group, limiter: Limiter) -> bool:
        """A queue's own order covers its tasks, as does a key's. Only it knows what ageing adds."""
        _, task, key = limiter.scope
        is_covered = key or not task or (group.lane.rules.ageing and group.rank != place.rank)
        return bool(is_covered) and place.queue == group.lane.queue and self._is_own(place)

    def _back_of(self, limiters: Sequence[Limiter]) -> float:
        return max([self._now, *[x.since + _INSTANT for y in limiters for x in y.line.values()]])

    def _has_rivals(self, limiter: Limiter, line: list[Waiter]) -> bool:
        """A key's line costs a row. In one queue, a claim takes the key's jobs in order anyway."""
        if not limiter.scope[2]:
            return True
        if (name := limiter.name) not in self._rivals:
            tasks, request = self._policies.tasks_under(Scope.of_limit(name)), self._request
            own = [queue for queue, task in request.outlook.lanes if task in tasks]
            serves_all = request.queues is None and all(task in request.tasks for task in tasks)
            self._rivals[name] = own if serves_all and len(set(own)) <= 1 else None
        queues = self._rivals[name]
        return queues is None or (len(queues) > 1 and any(x.key for x in line))


def _is_for(place: Waiter, group: Group) -> bool:
    is_its_job = place.key is None or (place.rank, place.key) == (group.rank, group.key)
    return is_its_job and place.lane == group.lane.name
