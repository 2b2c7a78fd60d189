"""Scanning a lane for the key groups that are open: those whose limiters all have capacity."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from actors.model.limit import read_costs
from actors.model.limiter import Limiter, Scope
from actors.store.claim import ageing, batches, ordered_keys, ready_index
from actors.store.claim.fairness import Fairness, Running
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.held_keys import MANY_KEYS
from actors.store.claim.lines import Lines
from actors.store.claim.ready_index import Position
from actors.store.claim.request import ClaimRequest
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation, together

JOB_COSTS = "SELECT id, costs FROM actors_jobs WHERE id IN :ids AND costs IS NOT NULL"

_Walk = Callable[..., Operation[list[KeyGroup]]]
_Stretches = Iterable[tuple[Position, Position]]


class SortedGroups(NamedTuple):
    open: list[KeyGroup]
    held: list[KeyGroup]


class Scan:
    def __init__(
        self, limiters: Limiters, request: ClaimRequest, fairness: Fairness, lines: Lines
    ) -> None:
        self.holds: dict[Scope, float] = {}
        """The scopes that were found held, and the seconds until each may open."""
        self.has_looked_at_part = False
        """Whether it has left open groups out, so that a large job could go first."""
        self._tx = limiters.tx
        self._limiters = limiters
        self._fairness = fairness
        self._lines = lines
        self._max_rank = request.max_rank
        self._local: dict[str, list[Limiter]] = {}
        for cap, capacity in request.local_capacity.items():
            limiter = Limiter.with_capacity(Scope(), capacity)
            for task in cap.tasks:
                self._local.setdefault(task, []).append(limiter)
        self._of_lane: dict[tuple[str, str], list[Limiter]] = {}
        self._of_order: dict[tuple[str, str, str], Limiter] = {}
        self._passed_over: dict[tuple[str, str, int, str], KeyGroup] = {}

    def limiters_of(self, lane: Lane) -> list[Limiter]:
        if (own := self._of_lane.get((lane.queue, lane.task))) is None:
            own = self._limiters.of_lane(lane.queue, lane.task) + self._local.get(lane.task, [])
            if batching := self._limiters.policy(task=lane.task).batching:
                own.append(Limiter.with_capacity(Scope(), batches.most_per_claim(batching)))
            self._of_lane[lane.queue, lane.task] = own
            self._lines.enter(lane, own, among=own)
        return own

    def is_open(self, lane: Lane, limiters: list[Limiter]) -> bool:
        """Whether all have capacity. For one that has none, note when to look again."""
        is_open = True
        for limiter in limiters:
            is_shared = limiter.line or limiter.refused
            if (limiter.capacity_for(lane) if is_shared else limiter.capacity) <= 0:
                is_open = False
                self._note_hold(lane, limiter)
        return is_open

    def admits(self, group: KeyGroup) -> bool:
        """Whether the group is open, and may have another job to give."""
        return self.is_open(group.lane, group.limiters) and not group.has_run_dry

    def _note_hold(self, lane: Lane, limiter: Limiter) -> None:
        refused = limiter.has_refused(lane)
        _, until = limiter.hold_on(lane, refused.cost if refused else 1)
        if until < math.inf:
            # The scheduler skips a whole queue or task that is held, but not a mere lane.
            is_for_all = limiter.capacity <= 0 or limiter.scope[2]
            scope = Scope(*limiter.scope) if is_for_all else Scope(lane.queue, lane.task)
            self.holds[scope] = until - self._tx.now

    def pass_over(self, groups: Iterable[KeyGroup]) -> None:
        """Count these groups as held from now on, since any jobs left in them cannot be taken."""
        self._passed_over.update((group.name, group) for group in groups)

    def set_aside_newly_held(self, groups: Iterable[KeyGroup]) -> bool:
        """Some keys are seen to be held only once their jobs are locked. True if any is."""
        held: dict[Lane, list[KeyGroup]] = {}
        for group in groups:
            own = [] if group.taken else [each for each in group.limiters if each.scope[2]]
            if any(each.capacity_for(group.lane) <= 0 for each in own):
                held.setdefault(group.lane, []).append(group)
        for lane, of_lane in held.items():
            self._fairness.held_keys.set_aside(lane, of_lane, self._tx.now)
        return bool(held)

    def sort_out(self, lane: Lane, groups: list[KeyGroup]) -> Operation[SortedGroups]:
        """Give the groups their limiters, and so tell the open from the held."""
        result = SortedGroups([], [])
        if not groups:
            return result
        yield from self._give_limiters(lane, groups)
        for group in groups:
            is_open = self.is_open(lane, group.limiters)
            if self._passed_over and (passed_over := self._passed_over.get(group.name)):
                result.held.append(passed_over)  # It knows what its jobs cost.
            else:
                (result.open if is_open else result.held).append(group)
        return result

    def _give_limiters(self, lane: Lane, groups: list[KeyGroup]) -> Operation[None]:
        limiters, policy = self._limiters, self._limiters.policy(task=lane.task)
        keys = [group.key for group in groups]
        reads = [limiters.read_keys(lane, keys)] if any(keys) else []
        if policy.ordered:
            names = limiters.names_of(lane.task)
            reads.append(ordered_keys.add_limiters(groups, names, policy.ordered, self._of_order))
        if policy.batching and (several := [group for group in groups if not group.is_single]):
            reads.append(batches.add_limiters(self._tx, several, policy.batching))
        if reads:
            yield from together(*reads)

        of_lane, has_costs = self.limiters_of(lane), limiters.named_limits_of(lane.task)
        for group in groups:
            of_key = limiters.of_key(lane.queue, lane.task, group.key)
            group.limiters += of_lane + of_key
            if of_key and has_costs:
                self._lines.enter(lane, group.limiters, among=of_key)
        if has_costs and lane.has_more_groups:
            yield from self._refuse_large_heads(lane, groups)

    def _refuse_large_heads(self, lane: Lane, groups: list[KeyGroup]) -> Operation[None]:
        """A key that is saving up for its next job is held, though it has some room.

        A batch costs at least what its first job does.
        """
        partly_used = {
            group: own
            for group in {each.key: each for each in reversed(groups)}.values()
            if (own := [x for x in group.limiters if x.name and x.scope[2] and x.is_partly_used])
        }
        if partly_used and self._limiters.policy(lane.queue).lifo:
            yield from ready_index.start_at_newest([x for x in partly_used if not x.is_single])
        in_use = {group.cursor: (group, own) for group, own in partly_used.items()}
        for job, text in (yield JOB_COSTS, {"ids": in_use}) if in_use else ():
            (group, own), costs = in_use[job], read_costs(text)
            if all(costs.get(each.name, 1) <= each.largest_cost for each in own):
                group.refuse_if_too_large(costs, own)

    def open_groups(
        self, lane: Lane, wanted: int, running: Running, ageing_period: float | None
    ) -> Operation[list[KeyGroup]]:
        """The groups that the lane's next `wanted` jobs come from, in the order of their turns."""
        self._lines.examined.add(lane)
        if not lane.has_more_groups:
            return (yield from self.sort_out(lane, [lane.first_group()])).open
        found, saw_all = yield from self._find_open(lane, wanted, running)
        if ageing_period and found and not saw_all:
            found += yield from self._find_risen(lane, wanted, running, found[-1], ageing_period)
        elif not ageing_period and len(found) > wanted:
            found.sort(key=lambda group: (group.rank, running.get((lane.queue, group.key), 0)))
            del found[wanted:]
        if large := self._lines.large_job_of(lane, self.limiters_of(lane)):
            place = yield from ready_index.visit(lane, [(large.rank, large.key)])
            for group in (yield from self.sort_out(lane, place)).open:
                self.has_looked_at_part = True
                return [*(each for each in found if each.rank < group.rank), group]
        return found

    def _find_open(
        self, lane: Lane, wanted: int, running: Running
    ) -> Operation[tuple[list[KeyGroup], bool]]:
        tx, cache = self._tx, self._fairness.held_keys
        stretches = ready_index.stretches_in_turn(self._fairness.last_keys(lane), self._max_rank)
        if known := (yield from cache.recall(tx, lane, self._limiters.all_have_keys(lane))):
            found, saw_all = yield from self._go_round(
                lane, wanted, running, stretches, known.walk, known.set_aside
            )
            if key := known.next_to_open():
                self.holds[Scope(lane.queue, lane.task, key.name)] = key.opens_at - tx.now
        else:
            round_ = self._go_round(lane, wanted, running, stretches, ready_index.walk)
            _, (found, saw_all) = yield from together(cache.begin_walk(tx), round_)
            if saw_all:
                cache.remember(lane, found.open, found.held, tx.now)
        return found.open, saw_all

    def _find_risen(
        self, lane: Lane, wanted: int, running: Running, last: KeyGroup, period: float
    ) -> Operation[list[KeyGroup]]:
        """Groups of lower priority than `last`, whose jobs may have aged past it."""
        ranks = yield from ageing.most_risen_ranks(lane, last.rank, self._max_rank, period)
        last_keys = self._fairness.last_keys(lane)
        rounds = [
            self._go_round(
                lane, wanted, running, ready_index.stretches_of(rank, last_keys), ready_index.walk
            )
            for rank in sorted(ranks[: wanted + 1])
        ]
        return [group for found, _ in (yield from together(*rounds)) for group in found.open]

    def _go_round(
        self,
        lane: Lane,
        wanted: int,
        running: Running,
        stretches: _Stretches,
        walk: _Walk,
        on_held: Callable[[list[KeyGroup], float], None] | None = None,
    ) -> Operation[tuple[SortedGroups, bool]]:
        """Groups in turn until enough are open, and whether that took all there are.

        A key with jobs running may lose its turn to a later one without, so it does not count.
        """
        found, idle = SortedGroups([], []), 0

        def has_enough() -> bool:
            if idle >= wanted:
                return True
            return len(found.open) > wanted and found.open[-1].rank > found.open[wanted - 1].rank

        for after, end in stretches:
            has_more = not end.is_before(lane.rank, lane.key)
            while has_more and not has_enough():
                # The more it has had to pass, the longer the stride.
                steps = min(wanted - 2 * idle + len(found.open) + len(found.held), 5000)
                walked = yield from walk(self._tx, lane, after, end, steps)
                some = yield from self.sort_out(lane, walked)
                found.open.extend(some.open)
                found.held.extend(some.held)
                idle += sum([(lane.queue, group.key) not in running for group in some.open])
                if on_held:
                    on_held(some.held, self._tx.now)
                elif len(found.held) > MANY_KEYS:  # Going on will spare later claims the walk.
                    wanted = max(wanted, len(found.held) // 8)
                if has_more := len(walked) == steps:
                    after = Position(walked[-1].rank, walked[-1].key)
        return found, not has_enough()
