"""Admission: a job starts if all its limiters have room, and takes from them all together.

Pauses, rates, caps and named limits are stored limiters. A worker's own caps, an ordered key's turn
and a batch that is not yet full are limiters that are made here for the moment. It does no I/O.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from actors.model.limit import Costs, read_costs
from actors.model.limiter import HoldReason, Limiter, Scope
from actors.model.line import Waiter
from actors.store.claim import batches, ordered_keys
from actors.store.claim.groups import Group, Lane
from actors.store.claim.lines import Contender, Lines, saved_for
from actors.store.claim.lock import Locked
from actors.store.claim.offer import Offer, gives_way
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.request import ClaimRequest

_RENEWS_PLACE_SECONDS = 0.5
_until = attrgetter("until")


class Refusal(NamedTuple):
    limiter: Limiter
    reason: HoldReason
    until: float  # Infinity if time alone will not open it.
    cost: int


class Admission:
    def __init__(
        self, request: ClaimRequest, locked: Locked, suspended: Collection[str] = ()
    ) -> None:
        """No line is kept at the `suspended` named limits."""
        self.started: dict[Group, list[int]] = {}
        """The jobs that are to start, one for each slot."""
        self.served: list[tuple[Group, int]] = []
        self.used: dict[Group, int] = {}
        """How far it has come in each group's jobs."""
        self.batches: dict[int, batches.Batch] = {}  # By leader.
        self.lines = Lines(locked.limiters, request, locked.lanes, suspended)
        self._request = request
        self.passed_over = locked.missed
        """Jobs that were on offer, but were gone or too costly."""
        self.unmarked: list[Group] = []
        """Groups whose next job was enqueued before its task was ordered."""
        self.out_of_turn: dict[Group, int] = {}
        """Ordered groups in which the turn is that of this job, and not of the first."""
        self.is_waiting_to_be_alone = False
        self.limiters = locked.limiters
        self._to_hand = locked.jobs
        self._turns = locked.turns
        self._has_keyed_rows = locked.limiters.policies.has_keyed_rows
        self._is_open = dict.fromkeys(locked.lanes)
        self._local = [
            (cap.tasks, Limiter.with_capacity(Scope(), capacity))
            for cap, capacity in request.local_capacity.items()
        ]
        self.contenders: dict[Lane, Contender] = {}
        self.of_group: dict[Group, list[Limiter]] = {}
        self._with_own: list[Group] = []  # Those that have limiters beside their lane's.
        self._of_order: dict[tuple[str, str, str], Limiter] = {}

    # Limiters

    def contender(self, lane: Lane) -> Contender:
        if (contender := self.contenders.get(lane)) is None:
            limiters = self.limiters.of_lane(lane.queue, lane.task) if lane.rules.is_limited else []
            if self._local:
                limiters += [limiter for tasks, limiter in self._local if lane.task in tasks]
            contender = self.contenders[lane] = Contender(lane, limiters)
            if lane.rules.has_costs:
                lane.saved_for = saved_for(contender)
            for rival in self.lines.enter(contender, limiters, among=limiters) if limiters else ():
                if rival in self._is_open:
                    self.contender(rival)
        return contender

    def limiters_of(self, group: Group) -> list[Limiter]:
        if (limiters := self.of_group.get(group)) is None:
            lane = group.lane
            contender = self.contenders.get(lane) or self.contender(lane)
            limiters = contender.limiters
            may_have_own = self._has_keyed_rows or lane.rules.limits_each_key
            own = self.limiters.of_key(lane.queue, lane.task, group.key) if may_have_own else []
            if lane.rules.ordered and group.key and group.jobs:
                own.append(self._order_of(group))
            if own:
                limiters = limiters + own
                self._with_own.append(group)
                if lane.rules.has_costs:
                    self.lines.enter(contender, limiters, among=own)
            self.of_group[group] = limiters
        return limiters

    def turn_of(self, group: Group) -> Turn | None:
        return self._turns.get((self.limiters.policies.own_name(group.lane.task), group.key))

    def _order_of(self, group: Group) -> Limiter:
        """Unmarked jobs may each seem to have the turn, so a key has one open limiter at most."""
        task, turn = self.limiters.policies.own_name(group.lane.task), self.turn_of(group)
        if turn is None or turn.id != group.jobs[0]:
            if turn and ordered_keys.is_later_in(group, turn):
                self.out_of_turn[group] = turn.id
            if not ordered_keys.has_turn(group, turn):
                return Limiter.with_capacity(("", task, group.key), 0, HoldReason.ORDER)
            self.unmarked.append(group)
        limiter = Limiter.with_capacity(("", task, group.key), 1, HoldReason.ORDER)
        return self._of_order.setdefault(limiter.scope, limiter)

    # Admitting

    def admit_offer(self, offer: Offer) -> int:
        """Go through it in order until the slots are used. Returns how many are left."""
        slots = self._admit_suspects(offer.suspects)
        for group, most in offer.served:
            if not slots:
                break
            slots -= self.admit(group, most if most < slots else slots)
        for lane in self._is_open if slots else ():  # So that it is known which are held now.
            self.contender(lane)
        return slots

    def _admit_suspects(self, suspects: list[Group]) -> int:
        """Returns the slots that are left for other jobs. `jobs/crashes.py` has the reasons."""
        request = self._request
        slots, watched = request.slots, list(request.trials.watched)
        for group in suspects:
            company = None if group.company is None else max(group.company, 1)
            if not slots or (company and len(watched) >= min([company, *watched])):
                continue
            has_neighbours = request.running and not request.trials.has_waited
            if company == 1 and has_neighbours and self._could_start(group):
                self.is_waiting_to_be_alone = True
                return 0
            if self.admit(group, 1):
                slots = 0 if company == 1 else slots - 1
                watched += [company] if company else []
        return slots

    def _could_start(self, group: Group) -> bool:
        return bool(self._to_hand[group]) and not any(self.refusals(group))

    def admit(self, group: Group, most: int) -> int:
        """Give up to `most` slots to the group's next jobs or batches, and return how many."""
        lane = group.lane
        if lane not in self._is_open:
            return 0
        contender = self.contenders.get(lane) or self.contender(lane)
        if lane.saved_for and gives_way(group, lane.saved_for):
            return 0
        limiters = self.limiters_of(group)
        for limiter in limiters:
            is_shared = limiter.line or limiter.refused
            capacity = limiter.capacity_for(contender) if is_shared else limiter.capacity
            if capacity <= 0:
                return 0
            if capacity < most:
                most = capacity
        contender.is_examined = True

        used, to_hand = self.used.get(group, 0), self._to_hand[group]
        if used >= to_hand:
            return 0
        if lane.rules.has_costs or lane.rules.batching:
            return self._admit_one_by_one(group, contender, most, used, to_hand)
        end = self.used[group] = used + most if used + most < to_hand else to_hand
        self._start(group, contender, limiters, group.jobs[used:end])
        return end - used

    def _start(
        self,
        group: Group,
        contender: Contender,
        limiters: list[Limiter],
        jobs: list[int],
        costs: Mapping[Limiter, int] = {},
    ) -> None:
        for limiter in limiters:
            limiter.admit(jobs, costs.get(limiter) if costs else None)
            if limiter.line:
                limiter.line.leave(contender)
        self.started[group] = self.started[group] + jobs if group in self.started else jobs
        contender.started += len(jobs)
        self.served.append((group, len(jobs)))

    def _admit_one_by_one(
        self, group: Group, contender: Contender, most: int, used: int, to_hand: int
    ) -> int:
        """For jobs that have costs, or go in batches."""
        limiters = self.of_group[group]
        named = [limiter for limiter in limiters if limiter.name]
        largest = {limiter.name: limiter.largest_cost for limiter in named}
        ready: list[batches.Batch] = []
        due_at = None
        for batch in islice(batches.form(group, used, to_hand, largest), most):
            if batch.due_at > self.limiters.now:
                due_at = batch.due_at
            else:
                ready.append(batch)

        costs = {x: [batch.costs.get(x.name, 1) for batch in ready] for x in named}
        count = min([len(ready), *[x.count_fitting(contender, costs[x]) for x in named]])
        if count:
            totals = {limiter: sum(costs[limiter][:count]) for limiter in named}
            leaders = [batch.jobs[0] for batch in ready[:count]]
            self._start(group, contender, limiters, leaders, totals)
            if group.lane.rules.batching and group.window:
                self.batches.update(zip(leaders, ready, strict=False))
        # Jobs that no longer fit a limit that was lowered are passed over.
        end = ready[count - 1].end if count else used
        if end := batches.skip_too_costly(group, end, to_hand, largest):
            self.used[group] = end
        passed = end - used - sum([len(batch.jobs) for batch in ready[:count]])
        self.passed_over += passed
        group.lane.too_costly += passed
        if count < len(ready):
            self._refuse(group, contender, named, ready[count].costs)
        elif due_at is not None:
            self.of_group[group] = [*limiters, _until_full(group, due_at)]
            self._with_own.append(group)
        return count

    def _refuse(
        self, group: Group, contender: Contender, named: list[Limiter], costs: Costs
    ) -> None:
        """Close the limiters in which the group's next job does not fit."""
        is_open = all(limiter.capacity_for(contender) > 0 for limiter in named)
        for limiter in named if is_open else ():
            if (cost := costs.get(limiter.name, 1)) > limiter.room_for(contender):
                place = limiter.line and limiter.line.place_of(contender)
                since = place.since if place else limiter.now
                limiter.refuse(Waiter(since, *group.lane.name, group.rank, group.key, cost))

    # What holds the rest

    def refusals(self, group: Group) -> Iterator[Refusal]:
        """What holds the group's first job, before any has been admitted."""
        costs = read_costs(group.details[0].costs) if group.details else {}
        yield from _refusals(self.contender(group.lane), self.limiters_of(group), costs)
        if group.lane.rules.batching:
            batch = next(batches.form(group, 0, self._to_hand.get(group, 0), {}), None)
            if batch and batch.due_at > self.limiters.now:
                yield Refusal(_until_full(group, batch.due_at), HoldReason.BATCH, batch.due_at, 1)

    def held_lanes(self) -> Iterator[tuple[Contender, list[Refusal]]]:
        """Each lane that was asked about, with the stored limiters that it has left closed."""
        for contender in self.contenders.values():
            stored = [limiter for limiter in contender.limiters if any(limiter.scope)]
            yield contender, _refusals(contender, stored)

    def held_groups(self) -> Iterator[tuple[Group, Refusal]]:
        """The groups that limiters of their own now hold, each with the last of those to open."""
        for group in self._with_own:
            contender = self.contenders[group.lane]
            own = self.of_group[group][len(contender.limiters) :]
            if refusals := _refusals(contender, own):
                last = max(refusals, key=_until)
                if last.until == math.inf and last.limiter.line:
                    last = last._replace(until=self.limiters.now + _RENEWS_PLACE_SECONDS)
                yield group, last


def _refusals(
    lane: Contender, limiters: list[Limiter], costs: Mapping[str, int] = {}
) -> list[Refusal]:
    refusals = []
    for limiter in limiters:
        cost = waiter.cost if (waiter := limiter.has_refused(lane)) else costs.get(limiter.name, 1)
        if limiter.capacity_for(lane) <= 0 or (cost > 1 and cost > limiter.room_for(lane)):
            refusals.append(Refusal(limiter, *limiter.hold_on(lane, cost), cost))
    return refusals


def _until_full(group: Group, due_at: float) -> Limiter:
    return Limiter.with_capacity((*group.lane.name, group.key), 0, HoldReason.BATCH, due_at)
