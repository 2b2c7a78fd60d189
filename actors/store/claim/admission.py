"""Admission: a job starts if all its limiters have room, and takes from them all together.

Pauses, rates, caps and named limits are stored limiters. A worker's own caps, an ordered key's turn
and a batch that is not yet full are limiters that are made here for the moment. It does no I/O.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from operator import attrgetter

from actors.model.limit import Costs, read_costs
from actors.model.limiter import HoldReason, Limiter, Refusal, Scope
from actors.store.claim import batches, ordered_keys
from actors.store.claim.groups import Group, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.lock import Locked
from actors.store.claim.offer import Offer, gives_way
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.request import ClaimRequest

_RENEWS_PLACE_SECONDS = 0.5
_until = attrgetter("until")


class Admission:
    def __init__(self, request: ClaimRequest, locked: Locked, suspended: Collection[str] = ()):
        """The `suspended` named limits keep room for no job."""
        self.started: dict[Group, list[int]] = {}
        """The jobs that are to start, one for each slot."""
        self.started_in = dict.fromkeys(locked.lanes, 0)
        self.served: list[tuple[Group, int]] = []
        self.used: dict[Group, int] = {}
        """How far it has come in each group's jobs."""
        self.batches: dict[int, batches.Batch] = {}  # By leader.
        self.passed_over = locked.missed
        """Jobs that were on offer, but were gone or too costly."""
        self.unmarked: list[Group] = []
        """Groups whose next job was enqueued before its task was ordered."""
        self.out_of_turn: dict[Group, int] = {}
        """Ordered groups in which the turn is that of this job, and not of the first."""
        self.is_waiting_to_be_alone = False
        self.limiters = locked.limiters
        self.lines = Lines(request, locked.limiters, suspended)
        self.of_lane: dict[Lane, list[Limiter]] = {}
        self.of_group: dict[Group, list[Limiter]] = {}
        self._request = request
        self._to_hand, self._turns = locked.jobs, locked.turns
        self._has_keyed_rows = locked.limiters.policies.has_keyed_rows
        self._local = [
            (cap.tasks, Limiter.with_capacity(Scope(), capacity))
            for cap, capacity in request.local_capacity.items()
        ]
        self._with_own: list[Group] = []  # Those that have limiters beside their lane's.
        self._of_order: dict[tuple[str, str, str], Limiter] = {}
        self._refused: dict[Lane, dict[Group, Costs]] = {}

    # Limiters

    def limiters_of_lane(self, lane: Lane) -> list[Limiter]:
        if (limiters := self.of_lane.get(lane)) is None:
            limiters = self.limiters.of_lane(lane.queue, lane.task) if lane.rules.is_limited else []
            if self._local:
                limiters += [limiter for tasks, limiter in self._local if lane.task in tasks]
            self.of_lane[lane] = limiters
            if lane.rules.has_costs:  # Another worker may have found a large job.
                lane.saved_for = self.lines.saved_for(lane, limiters) or lane.saved_for
        return limiters

    def limiters_of(self, group: Group) -> list[Limiter]:
        if (limiters := self.of_group.get(group)) is None:
            lane = group.lane
            limiters = self.limiters_of_lane(lane)
            may_have_own = self._has_keyed_rows or lane.rules.per_key
            own = self.limiters.of_key(lane.queue, lane.task, group.key) if may_have_own else []
            if lane.rules.ordered and group.key and group.jobs:
                own.append(self._order_of(group))
            if own:
                limiters = limiters + own
                self._with_own.append(group)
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
        for lane in self.started_in if slots else ():  # So that it is known which are held now.
            self.limiters_of_lane(lane)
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
        if lane not in self.started_in:  # Another transaction has locked its limits.
            return 0
        limiters = self.limiters_of(group)
        used, to_hand = self.used.get(group, 0), self._to_hand[group]
        if used >= to_hand or (lane.saved_for and gives_way(group, lane.saved_for)):
            return 0
        for limiter in limiters:
            capacity = limiter.capacity
            if limiter.line:
                capacity -= self.lines.kept_from(group, limiter)
            if capacity < most:
                most = capacity
        if lane.rules.has_costs or lane.rules.batching:
            return self._admit_one_by_one(group, max(most, 0), used, to_hand)
        if most <= 0:
            self._refuse(group, {})
            return 0
        end = self.used[group] = used + most if used + most < to_hand else to_hand
        self._start(group, limiters, group.jobs[used:end])
        return end - used

    def _start(
        self, group: Group, limiters: list[Limiter], jobs: list[int], costs: Mapping[str, int] = {}
    ) -> None:
        for limiter in limiters:
            if limiter.line:
                self.lines.note_start(group, limiter)
            limiter.admit(jobs, costs.get(limiter.name) if costs else None)
        self.started[group] = self.started[group] + jobs if group in self.started else jobs
        self.started_in[group.lane] += len(jobs)
        self.served.append((group, len(jobs)))

    def _admit_one_by_one(self, group: Group, most: int, used: int, to_hand: int) -> int:
        """For jobs that have costs, or go in batches."""
        lane, limiters, now = group.lane, self.of_group[group], self.limiters.now
        named = [limiter for limiter in limiters if limiter.name]
        largest = {limiter.name: limiter.largest_cost for limiter in named}
        formed = list(islice(batches.form(group, used, to_hand, largest), max(most, 1)))
        ready = [batch for batch in formed if batch.due_at <= now]

        costs = {x.name: [batch.costs.get(x.name, 1) for batch in ready] for x in named}
        fitting = [x.count_fitting(costs[x.name], self.lines.kept_from(group, x)) for x in named]
        if lane.saved_for is group:
            lane.saved_for = None
        if count := min([most, len(ready), *fitting]):
            leaders = [batch.jobs[0] for batch in ready[:count]]
            self._start(group, limiters, leaders, {x: sum(costs[x][:count]) for x in costs})
            if lane.rules.batching and group.window:
                self.batches.update(zip(leaders, ready, strict=False))
        # Jobs that no longer fit a limit that was lowered are passed over.
        end = ready[count - 1].end if count else used
        if end := batches.skip_too_costly(group, end, to_hand, largest):
            self.used[group] = end
        passed = end - used - sum([len(batch.jobs) for batch in ready[:count]])
        self.passed_over += passed
        lane.too_costly += passed
        if count < len(ready):
            self._refuse(group, ready[count].costs)
        elif len(ready) < len(formed):
            self.of_group[group] = [*limiters, _until_full(group, formed[-1].due_at)]
            self._with_own.append(group)
        return count

    def _refuse(self, group: Group, costs: Costs) -> None:
        """The group's next job, which has these costs, does not fit."""
        lane, limiters = group.lane, self.of_group[group]
        self._refused.setdefault(lane, {})[group] = costs
        if group not in self.started:  # Or it has had its turn.
            refusals = self.lines.note_refusal(group, costs, limiters)
            if group.window and all(x.cost > 1 and not x.limiter.scope[2] for x in refusals):
                lane.saved_for = group

    def store_lines(self, *, has_free_slots: bool) -> None:
        """A lane that has been served, and has more jobs, is back in line at once."""
        for lane, group in {group.lane: group for group in self.started}.items():
            if lane.in_turn and any(x.capacity <= 0 for x in self.of_lane[lane]):
                self.lines.note_refusal(group, {}, self.of_lane[lane])
        self.lines.store(has_free_slots=has_free_slots)

    # What holds the rest

    def refusals(self, group: Group) -> Iterator[Refusal]:
        """What holds the group's first job, before any has been admitted."""
        costs = read_costs(group.details[0].costs) if group.details else {}
        yield from self.lines.refusals(group, self.limiters_of(group), costs)
        if group.lane.rules.batching:
            batch = next(batches.form(group, 0, self._to_hand.get(group, 0), {}), None)
            if batch and batch.due_at > self.limiters.now:
                yield Refusal(_until_full(group, batch.due_at), HoldReason.BATCH, batch.due_at, 1)

    def held_lanes(self) -> Iterator[tuple[Lane, list[Refusal]]]:
        """Each lane that was asked about, with what the stored limiters say to its next job."""
        for lane, limiters in self.of_lane.items():
            stored = [limiter for limiter in limiters if any(limiter.scope)]
            if refused := self._refused.get(lane):
                found = (
                    self.lines.refusals(group, stored, costs) for group, costs in refused.items()
                )
                yield lane, next(filter(None, found), [])
            else:
                yield lane, list(filter(None, [limiter.refusal() for limiter in stored]))

    def held_groups(self) -> Iterator[tuple[Group, Refusal]]:
        """The groups that limiters of their own now hold, each with the last of those to open."""
        for group in self._with_own:
            own = self.of_group[group][len(self.of_lane[group.lane]) :]
            costs = self._refused.get(group.lane, {}).get(group, {})
            if refusals := self.lines.refusals(group, own, costs):
                last = max(refusals, key=_until)
                if last.until == math.inf and last.limiter.line:
                    last = last._replace(until=self.limiters.now + _RENEWS_PLACE_SECONDS)
                yield group, last


def _until_full(group: Group, due_at: float) -> Limiter:
    return Limiter.with_capacity((*group.lane.name, group.key), 0, HoldReason.BATCH, due_at)
