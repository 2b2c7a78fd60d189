"""Whose turn it is among queues and keys. A worker keeps this from one claim to the next."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from actors.model.limiter import Scope
from actors.store.claim import ready_index
from actors.store.claim.held_keys import HeldKeyCache
from actors.store.claim.ready_index import KeyGroup, Lane
from actors.store.sql.dialects import Operation

_SCOPES_REMEMBERED, _RANKS_REMEMBERED = 2000, 8


class _Round(NamedTuple):
    """One pass over the keys of a rank, in their order.

    It is for the keys that had jobs when it began. Otherwise keys that keep rising, as order
    numbers do, would make it last for ever.
    """

    last_key: str
    newest: int  # The highest job id when it began.
    tasks: Set[str]  # Those that have had a turn in it.

    def has_left(self, group: KeyGroup) -> bool:
        # A task that only ever has new keys to offer gets one turn all the same.
        return self.last_key < group.key and (
            group.head <= self.newest or group.lane.task not in self.tasks
        )


class Fairness:
    def __init__(self) -> None:
        self.crowds = HeldKeyCache()
        # Fair queueing: jobs by weight, on a scale whose present is `_level`.
        self._served: dict[str, float] = {}
        self._level = 0.0
        self._rounds: dict[Scope, dict[int, _Round]] = {}  # Of a queue, and of each task in it.

    def queues_in_turn(self, queues: Iterable[str]) -> list[str]:
        return sorted(queues, key=lambda queue: self._served.get(queue, -math.inf))

    def charge(self, served: Mapping[str, float], filled: Iterable[str]) -> None:
        """Count jobs by weight. A queue that was idle or held has no credit saved."""
        starts = {queue: max(self._served.get(queue, 0.0), self._level) for queue in served}
        for queue, amount in served.items():
            _put_last(self._served, queue, starts[queue] + amount, _SCOPES_REMEMBERED)
        # Only a queue that could use its whole share shows how far behind a busy one is.
        busy = [starts[queue] for queue in filled]
        self._level = min(busy) if busy else max(starts.values(), default=self._level)

    def last_keys(self, lane: Lane) -> dict[int, str]:
        rounds = self._rounds.get(Scope(lane.queue, lane.task), {})
        return {rank: each.last_key for rank, each in rounds.items()}

    def sort(self, queue: str, found: list[KeyGroup]) -> None:
        """Put the groups of several tasks in turn: those left in this round, then the next's."""
        rounds = self._rounds.get(Scope(queue), {})
        left = {(x.rank, x.key) for x in found if x.rank in rounds and rounds[x.rank].has_left(x)}
        found.sort(key=lambda group: (group.rank, (group.rank, group.key) not in left, group.key))

    def pass_on(self, scope: Scope, group: KeyGroup, tasks: Set[str]) -> Operation[None]:
        """Note that the keys up to the group's have had their turn, with jobs of these tasks."""
        rounds = self._rounds.get(scope, {})
        _put_last(self._rounds, scope, rounds, _SCOPES_REMEMBERED)
        current = rounds.pop(group.rank, None)
        key: str | None = group.key
        if not current or group.key <= current.last_key:
            current = _Round(group.key, max(group.lane.newest, group.head), frozenset())
        elif not current.has_left(group):
            # A queue's keys come sorted with those of this round first. A task's come as stored.
            key = (yield from ready_index.skip_newer(group, current.newest)) if scope.task else None
        if key is not None:
            moved_on = _Round(key, current.newest, current.tasks | tasks)
            _put_last(rounds, group.rank, moved_on, _RANKS_REMEMBERED)


def _put_last(recent: dict[Any, Any], key: object, value: object, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
