"""Locking the next jobs of key groups, and reading what else is needed to choose among them.

For most groups the ids are enough. Under a named limit each job has its costs, under ageing it
has its level, and the jobs of a batch task are put together in batches.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from actors.model.limit import read_costs
from actors.model.limiter import HoldReason, Limiter
from actors.model.policy import Batching
from actors.model.validation import MAX_ID
from actors.store.claim import ageing, batches, ordered_keys, ready_index
from actors.store.claim.groups import Details, KeyGroup
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.take import take_chosen
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation, together

_DETAILS = """
    SELECT id, run_at, costs, CASE WHEN :with_sizes = 1 THEN {payload_size} END
    FROM actors_jobs WHERE id IN :ids"""


def _closed_by_costs(group: KeyGroup) -> Limiter:
    """It holds a key whose jobs all cost too much, until there is news of that key."""
    scope = group.lane.queue, group.lane.task, group.key
    limiter = Limiter.with_capacity(scope, 0, HoldReason.TOO_COSTLY)
    limiter.is_lasting = True
    return limiter


class Locker:
    """Serves one claim, whose `result` has its own copy of the worker's fairness."""

    def __init__(
        self,
        limiters: Limiters,
        request: ClaimRequest,
        result: Claimed,
        locked_in_advance: Iterable[KeyGroup] = (),
    ) -> None:
        self._tx = limiters.tx
        self._limiters = limiters
        self._request = request
        self._snoozing = request.snoozing
        self._batch_sizes = request.batch_sizes
        self._detours = result.fairness.detours
        self._locked_in_advance = {group.name: group for group in locked_in_advance}
        self._result = result

    def lock_first(self, wanted: Sequence[tuple[KeyGroup, int]]) -> Operation[None]:
        """Lock so many jobs of each group. One statement serves all that are read alike."""
        groups = [group for group, _ in wanted]
        yield from self._place_cursors(groups)
        alike: dict[tuple[int, bool], list[KeyGroup]] = {}
        for group, depth in wanted:
            if not (self._locked_in_advance and self._adopt_locked(group)):
                alike.setdefault((1 if group.is_single else depth, group.lifo), []).append(group)
        yield from together(*[self._lock_alike(same, depth) for (depth, _), same in alike.items()])
        if self._snoozing and (at_end := self._detours.wrap_round(groups)):
            yield from self._lock_next(at_end, 1)
        yield from self._examine(groups)
        for group in groups:
            if group.levels and group.locked:
                group.level = group.levels[group.locked[-1]]

    def lock_more(self, groups: list[KeyGroup], depth: int) -> Operation[None]:
        yield from self._lock_next(groups, depth)
        yield from self._examine(groups)

    def take(self, groups: list[KeyGroup]) -> Operation[Counter[tuple[str, str]]]:
        """Start the jobs that were admitted from these groups, and count them by lane."""
        tasks = {group.lane.task for group in groups}
        if ordered := {task for task in tasks if self._limiters.policy(task=task).ordered}:
            ordered_keys.note_taken(self._tx, [x for x in groups if x.lane.task in ordered])
        if self._snoozing:
            has_swept = self._detours.note_taken(groups, self._limiters, self._snoozing)
            self._result.has_more |= has_swept
        return (yield from take_chosen(self._tx, self._request, groups, self._result))

    def _place_cursors(self, groups: list[KeyGroup]) -> Operation[None]:
        lifo = {x for x in {group.lane.queue for group in groups} if self._limiters.policy(x).lifo}
        probing = []
        for group in groups:
            if group.is_single:
                group.is_in_order, group.exhausted = False, True
            elif group.lane.queue in lifo:
                group.cursor, group.lifo, group.is_in_order = MAX_ID, True, False
            if group.limiters and not group.is_single:
                if self._limiters.any_probing and any(each.probing for each in group.limiters):
                    group.is_in_order = False
                    probing.append(group)
                elif self._detours:
                    self._detours.place_cursor(group, self._limiters)
        if probing:
            yield from ready_index.start_at_least_failed(probing)

    def _adopt_locked(self, group: KeyGroup) -> bool:
        """Use the jobs that were locked in advance, unless an older one has since become ready."""
        early = self._locked_in_advance.pop(group.name, None)
        if not (early and early.locked and group.is_in_order and early.head <= group.head):
            return False
        if self._batching(group) or group.cursor > max(group.head, early.locked[-1]):
            return False
        group.locked, group.cursor, group.exhausted = early.locked, early.cursor, early.exhausted
        self._result.contended |= early.locked[-1] != group.head
        return True

    def _lock_alike(self, groups: list[KeyGroup], depth: int) -> Operation[None]:
        # A walk has just named the heads of a lane's several groups.
        named = [
            group
            for group in (groups if depth == 1 and not groups[0].lifo else ())
            if group.is_single or (group.lane.has_more_groups and group.cursor == group.head)
        ]
        if named := [x for x in named if x.is_single or not self._batching(x)]:
            yield from ready_index.lock_heads(self._tx, named)
            groups = [group for group in groups if not (group.locked or group.is_single)]
        yield from self._lock_next(groups, depth)

    def _lock_next(self, groups: list[KeyGroup], depth: int) -> Operation[None]:
        by_size: dict[int, list[KeyGroup]] = {}
        for group in groups:
            batching = self._batching(group)
            by_size.setdefault(batching.size if batching else 1, []).append(group)
        for size, same in by_size.items():
            if (yield from ready_index.lock_next(self._tx, same, depth * size, lifo=same[0].lifo)):
                self._result.contended = True

    def _batching(self, group: KeyGroup) -> Batching | None:
        task = group.lane.task
        if task not in self._batch_sizes or not (
            stored := self._limiters.policy(task=task).batching
        ):
            return None
        # During a deploy, what is stored may be more than this worker's code takes.
        return stored._replace(size=min(stored.size, self._batch_sizes[task]))

    def _examine(self, groups: list[KeyGroup]) -> Operation[None]:
        """Read what matters of the jobs that have just been locked."""
        tasks = {group.lane.task for group in groups}
        named = {task for task in tasks if self._limiters.named_limits_of(task)}
        batched = tasks.intersection(self._batch_sizes)
        special = named | batched
        examined = groups = [x for x in groups if (x.ageing or x.lane.task in special) and x.locked]
        while groups:
            details = yield from self._read_details(groups, bool(batched))
            too_costly = 0
            for group in groups:
                if group.lane.task in named:
                    too_costly += self._take_in_costs(group, details)
                if batched and (batching := self._batching(group)):
                    batches.form(group, batching, details, self._tx.now)
                if group.ageing:
                    group.levels = ageing.levels(group, details, self._tx.now)
            groups = [x for x in groups if too_costly and not (x.locked or x.exhausted)]
            yield from self._lock_next(groups, min(4 * too_costly, 2000))
        for group in examined:
            if group.has_too_costly and group.key and not (group.locked or group.taken):
                group.limiters.append(_closed_by_costs(group))

    def _read_details(
        self, groups: list[KeyGroup], with_sizes: bool
    ) -> Operation[dict[int, Details]]:
        """None are needed for full batches of small jobs that have no costs."""
        if not (ids := [job for group in groups for job in group.locked]):
            return {}
        sizes = list(map(self._size_of_plain_batches, groups)) if with_sizes else [0]
        if all(sizes) and (yield from batches.are_small(ids, max(sizes))):
            return {}
        rows = yield _DETAILS, {"ids": ids, "with_sizes": int(with_sizes)}
        return {row[0]: tuple.__new__(Details, row) for row in rows}

    def _size_of_plain_batches(self, group: KeyGroup) -> int:
        """Zero unless its locked jobs make full batches, and only their number matters."""
        batching = self._batching(group)
        if not batching or group.ageing or self._limiters.named_limits_of(group.lane.task):
            return 0
        return 0 if len(group.locked) % batching.size else batching.size

    def _take_in_costs(self, group: KeyGroup, details: Mapping[int, Details]) -> int:
        """Pass over jobs that no longer fit a limit that was lowered, and return how many."""
        costs = {job: read_costs(details[job].costs) for job in group.locked}
        fitting = group.locked
        for limiter in group.limiters:
            if name := limiter.name:
                largest = limiter.largest_cost
                fitting = [job for job in fitting if costs[job].get(name, 1) <= largest]
        passed_over = len(group.locked) - len(fitting)
        if passed_over and not fitting and group.is_in_order and not group.taken:
            self._detours.note_too_costly(group, passed_over, self._tx.now)
        group.has_too_costly |= passed_over > 0
        group.locked, group.costs = fitting, {**(group.costs or {}), **costs}
        return passed_over
