"""Finding the groups that one claim may take from: those whose limiters all have capacity, in turn."""

import math
from collections.abc import Callable, Iterable, Mapping

from actors.model.limiter import Limiter, Scope, Usage
from actors.model.policy import Limits
from actors.model.validation import MAX_COUNT
from actors.store.claim import ready_index
from actors.store.claim.fairness import Fairness
from actors.store.claim.held_keys import MANY_KEYS
from actors.store.claim.ready_index import KeyGroup, Lane
from actors.store.limits import Limiters
from actors.store.sql.dialects import Operation

_Sorted = tuple[list[KeyGroup], list[KeyGroup]]  # Those that are open, and those that are held.


class Scan:
    def __init__(
        self, limiters: Limiters, turns: Fairness, capacity_here: Mapping[str, int], max_rank: int
    ) -> None:
        self.holds: dict[Scope, float] = {}  # Seconds until each may open.
        self._tx = limiters.tx
        self._limiters = limiters
        self._turns = turns
        self._max_rank = max_rank
        self._bulkheads = {
            task: Limiter(
                ("", task, ""), Limits(cap=MAX_COUNT), Usage(), 0, False, MAX_COUNT - capacity
            )
            for task, capacity in capacity_here.items()
        }
        self._spent: set[tuple[str, str, int, str]] = set()

    def limiters_of(self, lane: Lane) -> list[Limiter]:
        limiters = self._limiters.of_lane(lane.queue, lane.task)
        return [*limiters, self._bulkheads[lane.task]] if lane.task in self._bulkheads else limiters

    def is_open(self, limiters: list[Limiter]) -> bool:
        """Whether all have capacity. For one that has none, note when to look again."""
        is_open = True
        for limiter in limiters:
            if limiter.capacity <= 0:
                is_open = False
                if limiter.until < math.inf:
                    self.holds[Scope(*limiter.scope)] = limiter.until - self._tx.now
        return is_open

    def pass_over(self, spent: Iterable[KeyGroup]) -> None:
        """Count these groups as held from now on, since any jobs left in them cannot be taken."""
        self._spent.update((x.lane.queue, x.lane.task, x.rank, x.key) for x in spent)

    def sort_out(self, lane: Lane, found: list[KeyGroup]) -> Operation[_Sorted]:
        """Give the groups their limiters."""
        queue, task, shared = lane.queue, lane.task, self.limiters_of(lane)
        if keys := [group.key for group in found if group.key]:
            yield from self._limiters.open_keys(task, keys)
        admissible: list[KeyGroup] = []
        held: list[KeyGroup] = []
        for group in found:
            group.limiters = shared + self._limiters.of_key(queue, task, group.key)
            spent = self._spent and (queue, task, group.rank, group.key) in self._spent
            (admissible if self.is_open(group.limiters) and not spent else held).append(group)
        return admissible, held

    def open_groups(self, lane: Lane, wanted: int) -> Operation[list[KeyGroup]]:
        """The lane's next `wanted` open groups."""
        assert lane.head
        tx, crowds = self._tx, self._turns.crowds
        if not lane.several:
            found, _ = yield from self.sort_out(
                lane, [KeyGroup(lane, lane.rank, lane.key, lane.head)]
            )
        elif crowd := (yield from crowds.recall(tx, lane)):
            (found, held), _ = yield from self._go_round(lane, wanted, crowd.walk)
            crowd.set_aside(held, tx.now)
            key, look_at = crowd.next_look()
            self.holds[Scope(lane.queue, lane.task, key)] = look_at - tx.now
        else:
            (found, held), seen_all = yield from self._go_round(lane, wanted, ready_index.walk)
            if seen_all:
                crowds.remember(lane, found, held, tx.now)
        return found[:wanted]

    def _go_round(
        self, lane: Lane, wanted: int, walk: Callable[..., Operation[list[KeyGroup]]]
    ) -> Operation[tuple[_Sorted, bool]]:
        """Lanes in turn until enough are open, and whether that took all there are."""
        found: list[KeyGroup] = []
        held: list[KeyGroup] = []
        for after, end in ready_index.in_turn(self._turns.last_keys(lane), self._max_rank):
            more = not ready_index.beyond(lane.rank, lane.key, end)
            while more and len(found) < wanted:
                steps = min(wanted - len(found) + len(held), 5000)
                walked = yield from walk(self._tx, lane, after, end, steps)
                admissible, closed = yield from self.sort_out(lane, walked)
                found += admissible
                held += closed
                if len(held) > MANY_KEYS:  # It is worth going on, to spare later claims the walk.
                    wanted = max(wanted, len(held) // 8)
                if more := len(walked) == steps:
                    after = walked[-1].rank, walked[-1].key
        return (found, held), len(found) < wanted
