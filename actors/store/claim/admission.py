"""The exact gate: a job starts if all its limiters have room, and takes from them all together.

Pauses, rates, caps and named limits are stored limiters. A worker's own caps, an ordered key's turn
and a batch that is not yet full are limiters that are made here for the moment. It does no I/O.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from actors.model.limit import Costs, read_costs
from actors.model.limiter import HoldReason, Limiter, Scope
from actors.model.line import Waiter
from actors.store.claim import batches, ordered_keys
from actors.store.claim.gates import Gate, Offer, gives_way
from actors.store.claim.groups import Group, Lane
from actors.store.claim.lines import Contender, Lines, saved_for
from actors.store.claim.lock import Locked
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.request import ClaimRequest

_RENEWS_PLACE_SECONDS = 0.5


class Refusal(NamedTuple):
    limiter: Limiter
    reason: HoldReason
    until: float  # Infinity if time alone will not open it.
    cost: int


class Admission(Gate):
    def __init__(
        self,
        request: ClaimRequest,
        locked: Locked,
        lines: Lines,
    ) -> None:
        super().__init__(locked.lanes)
        self.started: dict[Group, list[int]] = {}
        """The jobs that are to start, one for each slot."""
        self.batches: dict[Group, list[batches.Batch]] = {}
        self.lines = lines
        self.is_patient = False
        """Whether a slot is to be left free for a job that is next but is not to hand."""
        self.slots_left_free = 0
        self.too_costly = 0
        self.unmarked: list[Group] = []
        """Groups whose next job was enqueued before its task was ordered."""
        self.is_waiting_to_be_alone = False
        self.limiters = locked.limiters
        self._to_hand = locked.jobs
        self._turns = locked.turns
        self._has_keyed_rows = locked.limiters.policies.has_keyed_rows
        self._is_open = set(locked.lanes)
        self._local = [
            (cap.tasks, Limiter.with_capacity(Scope(), capacity))
            for cap, capacity in request.local_capacity.items()
        ]
        self.contenders: dict[Lane, Contender] = {}
        self.of_group: dict[Group, list[Limiter]] = {}
        self._with_own: list[Group] = []  # Those that have limiters beside their lane's.
        self._stood_back: set[tuple[Limiter, Contender]] = set()
        self._of_order: dict[tuple[str, str, str], Limiter] = {}

    # Limiters

    def _contender(self, lane: Lane) -> Contender:
        if (contender := self.contenders.get(lane)) is None:
            limiters = self.limiters.of_lane(lane.queue, lane.task) if lane.rules.is_limited else []
            if self._local:
                limiters += [limiter for tasks, limiter in self._local if lane.task in tasks]
            contender = self.contenders[lane] = Contender(lane, limiters)
            if lane.rules.has_costs:
                contender.saved_for = saved_for(contender)
            for rival in self.lines.enter(contender, limiters, among=limiters) if limiters else ():
                if rival in self._is_open:
                    self._contender(rival)
        return contender

    def limiters_of(self, group: Group) -> list[Limiter]:
        if (limiters := self.of_group.get(group)) is None:
            lane = group.lane
            contender = self.contenders.get(lane) or self._contender(lane)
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
        task = self.limiters.policies.own_name(group.lane.task)
        turn = self._turns.get((task, group.key))
        if turn is None or turn.id != group.jobs[0]:
            if not ordered_keys.has_turn(group, turn):
                return Limiter.with_capacity(("", task, group.key), 0, HoldReason.ORDER)
            self.unmarked.append(group)
        limiter = Limiter.with_capacity(("", task, group.key), 1, HoldReason.ORDER)
        return self._of_order.setdefault(limiter.scope, limiter)

    # Admitting

    def capacity(self, lane: Lane) -> int:
        if lane in self.closed or lane not in self._is_open:
            return 0
        return self._contender(lane).capacity()

    def waits_to_be_alone(self, suspect: Group) -> bool:
        could_start = self._to_hand.get(suspect) and not any(self.refusals(suspect))
        self.is_waiting_to_be_alone = bool(could_start)
        return self.is_waiting_to_be_alone

    def admit(self, group: Group, most: int) -> int:
        lane = group.lane
        if lane not in self._is_open:
            self.closed.add(lane)
            return 0
        contender = self.contenders.get(lane) or self._contender(lane)
        if contender.saved_for and gives_way(group, contender.saved_for):
            return 0
        to_hand = self._to_hand.get(group)
        limiters = contender.limiters if to_hand is None else self.limiters_of(group)
        for limiter in limiters:
            is_shared = limiter.line or limiter.refused
            capacity = limiter.capacity_for(contender) if is_shared else limiter.capacity
            if capacity <= 0:
                if limiter.capacity > 0:
                    self._stood_back.add((limiter, contender))
                if not limiter.scope[2]:
                    self.closed.add(lane)
                return 0
            if capacity < most:
                most = capacity
        contender.is_examined = True

        used = self.used.get(group, 0)
        # News may have come since the locks, of jobs that go before those and are not yet seen.
        if not (to_hand and group.jobs) or used >= to_hand:
            return self._leave_free(group, most, used)
        if lane.rules.has_costs or lane.rules.batching:
            slots = self._admit_one_by_one(group, contender, most, used, to_hand)
        else:
            jobs = group.jobs[used : used + most if used + most < to_hand else to_hand]
            self._start(group, contender, limiters, jobs)
            self.used[group] = used + (slots := len(jobs))
        if slots < most and self.used.get(group, 0) >= to_hand:
            slots += self.admit(group, most - slots)
        return slots

    def admit_as_offered(self, offer: Offer) -> None:
        """In place of a second choice, for an offer of no more jobs than there are slots."""
        for group, jobs in offer.used.items():
            lane = group.lane
            contender = self.contenders.get(lane) or self._contender(lane)
            is_free = not (lane.rules.is_limited or contender.limiters or self._has_keyed_rows)
            if is_free and self._to_hand[group] == jobs <= len(group.jobs):
                self.started[group], self.used[group] = group.jobs[:jobs], jobs
                contender.started += jobs
            else:
                slots = -(-jobs // lane.rules.batching.size) if lane.rules.batching else jobs
                self.has_more |= self.admit(group, slots) < slots
        self.served = [group for group in offer.served if group in self.started]
        self.has_more |= offer.has_more

    def _leave_free(self, group: Group, most: int, used: int) -> int:
        """The group may have a job that could start, but that is for the next claim to see."""
        if not (left := min(most, len(group.jobs) + group.unseen - used)):
            return 0
        self.has_more = True
        if not self.is_patient:
            return 0
        self.slots_left_free += left
        return left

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
        self.served.append(group)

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
                self.batches.setdefault(group, []).extend(ready[:count])
        # Jobs that no longer fit a limit that was lowered are passed over.
        end = ready[count - 1].end if count else used
        if end := batches.skip_too_costly(group, end, to_hand, largest):
            self.used[group] = end
        passed = end - used - sum([len(batch.jobs) for batch in ready[:count]])
        self.too_costly += passed
        group.lane.too_costly += passed
        if count < len(ready):
            self._refuse(group, contender, named, ready[count].costs)
        elif due_at is not None:
            self.of_group[group] = [*limiters, _until_full(group, due_at)]
            self._with_own.append(group)
        elif count < most and end < to_hand:
            self.has_more = True  # The jobs that would fill its next batch are not to hand.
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
        contender, limiters = self._contender(group.lane), self.limiters_of(group)
        costs = read_costs(group.details[0].costs) if group.details else {}
        for limiter in limiters:
            cost = costs.get(limiter.name, 1)
            if limiter.capacity_for(contender) <= 0 or cost > limiter.room_for(contender):
                yield Refusal(limiter, *limiter.hold_on(contender, cost), cost)
        if group.lane.rules.batching:
            batch = next(batches.form(group, 0, self._to_hand.get(group, 0), {}), None)
            if batch and batch.due_at > self.limiters.now:
                yield Refusal(_until_full(group, batch.due_at), HoldReason.BATCH, batch.due_at, 1)

    def _closed(self, contender: Contender, limiters: list[Limiter]) -> list[Refusal]:
        refusals = []
        for limiter in limiters:
            if limiter.capacity_for(contender) <= 0:
                cost = waiter.cost if (waiter := limiter.has_refused(contender)) else 1
                refusals.append(Refusal(limiter, *limiter.hold_on(contender, cost), cost))
        return refusals

    def held_lanes(self) -> Iterator[tuple[Contender, list[Refusal]]]:
        """Each lane that was asked about, with the stored limiters that it has left closed."""
        for contender in self.contenders.values():
            stored = [limiter for limiter in contender.limiters if any(limiter.scope)]
            yield contender, self._closed(contender, stored)

    def held_groups(self) -> Iterator[tuple[Group, Refusal]]:
        """The groups that limiters of their own now hold, each with the last of those to open."""
        for group in self._with_own:
            contender = self.contenders[group.lane]
            own = self.of_group[group][len(contender.limiters) :]
            if len(own) == 1 and not ((only := own[0]).line or only.refused):  # As is usual.
                if only.capacity <= 0:
                    yield group, tuple.__new__(Refusal, (only, only.reason, only.until, 1))
            elif refusals := self._closed(contender, own):
                last = max(refusals, key=lambda refusal: refusal.until)
                if last.until == math.inf and last.limiter.line:
                    last = last._replace(until=self.limiters.now + _RENEWS_PLACE_SECONDS)
                yield group, last

    def out_of_turn(self) -> dict[Group, Turn]:
        """Ordered groups in which the turn is that of a later job than the first."""
        waiting = [x for x in self._with_own if x not in self.started] if self._turns else ()
        turns = {group: self.turn_of(group) for group in waiting}
        return {x: turn for x, turn in turns.items() if turn and ordered_keys.is_later_in(x, turn)}

    def has_turn_come(self) -> bool:
        """Whether a lane has stood back for others that have since left the line."""
        return any(limiter.capacity_for(lane) > 0 for limiter, lane in self._stood_back)


def _until_full(group: Group, due_at: float) -> Limiter:
    return Limiter.with_capacity((*group.lane.name, group.key), 0, HoldReason.BATCH, due_at)
