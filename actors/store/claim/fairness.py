"""Which queue or key a free slot goes to: the one with the fewest running, or whose turn it is.

A worker keeps this from one claim to the next, and with it the held keys (`held_keys.py`) and the
detours (`detours.py`) that decide where a turn begins. A claim changes a copy and returns it, and
the worker adopts that after the commit. So a claim that is rolled back costs nobody a turn.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from operator import attrgetter
from typing import Any, NamedTuple

from actors.model.limiter import Scope
from actors.model.work import Claim
from actors.store.claim import ready_index
from actors.store.claim.detours import Detours
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.held_keys import HeldKeyCache
from actors.store.limits.running import HAS_SLOT
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.workers import first_token, worker_of

_SCOPES_REMEMBERED, _RANKS_REMEMBERED = 2000, 8
# Only long jobs can crowd others out, so what runs on other workers need not be known exactly.
_RECOUNT_SECONDS = 0.5

_RUNNING = f"""
    SELECT queue, key FROM actors_jobs INDEXED BY actors_running
    WHERE state = 'running' AND token %s AND {HAS_SLOT}"""
_RUNNING_ELSEWHERE = f"""
    SELECT queue, key, count(*) FROM (
        {_RUNNING % "< :low"} UNION ALL {_RUNNING % ">= :high"}
    ) AS others GROUP BY queue, key"""

Running = Counter[tuple[str, str]]  # By queue and key.
_queue_and_key = attrgetter("origin.queue", "origin.key")


class _Round(NamedTuple):
    """One pass over the keys of a rank, in their order.

    It is for the keys that had jobs when it began. Otherwise keys that keep rising, as order
    numbers do, would make it last for ever.
    """

    last_key: str
    newest: int  # The highest job id when it began.
    tasks: Set[str]  # Those that have had a turn in it.

    def owes_turn_to(self, group: KeyGroup) -> bool:
        # A task that only ever has new keys to offer gets one turn all the same.
        return self.last_key < group.key and (
            group.head <= self.newest or group.lane.task not in self.tasks
        )


class Fairness:
    def __init__(self) -> None:
        self.held_keys = HeldKeyCache()
        self.detours = Detours()
        self.looked_for_waits_at = -math.inf
        self._running_elsewhere: Mapping[tuple[str, str], int] = {}
        self._counted_at = -math.inf
        # Weighted fair queueing: the queue with the lowest virtual finish time goes next. A job
        # adds 1 / weight to its queue's.
        self._finish_times: dict[str, float] = {}
        self._virtual_now = 0.0
        # Round robin: for a queue, and for each task in it, the round that each rank is in.
        self._rounds: dict[Scope, Mapping[int, _Round]] = {}

    def copy(self) -> "Fairness":
        twin = Fairness()
        twin.held_keys, twin._virtual_now = self.held_keys.copy(), self._virtual_now
        twin._finish_times, twin._rounds = dict(self._finish_times), dict(self._rounds)
        twin.detours, twin.looked_for_waits_at = self.detours.copy(), self.looked_for_waits_at
        twin._running_elsewhere, twin._counted_at = self._running_elsewhere, self._counted_at
        return twin

    def count_running(
        self, tx: Transaction, token: int, here: Iterable[Claim]
    ) -> Operation[Running]:
        """The jobs that run on this worker and all others."""
        if tx.now >= self._counted_at + _RECOUNT_SECONDS:
            worker = worker_of(token)
            bounds = {"low": first_token(worker), "high": first_token(worker + 1)}
            rows = yield _RUNNING_ELSEWHERE, bounds
            self._running_elsewhere = {(queue, key): jobs for queue, key, jobs in rows}
            self._counted_at = tx.now
        running = Counter(map(_queue_and_key, here))
        running.update(self._running_elsewhere)
        return running

    def share(self, slots: int, weights: Mapping[str, int], running: Running) -> dict[str, int]:
        """Give each slot to the queue with the fewest running for its weight."""
        if len(weights) == 1:
            return dict.fromkeys(weights, slots)
        jobs: Counter[str] = Counter()
        for (queue, _), count in running.items():
            jobs[queue] += count
        queues = [
            (jobs[queue] / weight, self._finish_times.get(queue, -math.inf), queue)
            for queue, weight in weights.items()
        ]
        # Every queue is sure to be filled up to this level, so only the rest go one by one.
        level = min(queues)[0] + (slots - len(queues)) / sum(weights.values())
        shares = {x: max(0, int(level * weights[x]) - jobs[x]) for _, _, x in sorted(queues)}
        queues = [((jobs[x] + shares[x]) / weights[x], turn, x) for _, turn, x in queues]
        heapq.heapify(queues)
        for _ in range(slots - sum(shares.values())):
            _, turn, queue = queues[0]
            shares[queue] += 1
            heapq.heapreplace(queues, ((jobs[queue] + shares[queue]) / weights[queue], turn, queue))
        return {queue: share for queue, share in shares.items() if share}

    def charge(self, served: Mapping[str, float], filled: Iterable[str]) -> None:
        """Count jobs by weight. A queue that was idle or held has no credit saved."""
        starts = {
            queue: max(self._finish_times.get(queue, 0.0), self._virtual_now) for queue in served
        }
        for queue, amount in served.items():
            _put_last(self._finish_times, queue, starts[queue] + amount, _SCOPES_REMEMBERED)
        # Only a queue that could use its whole share shows how far behind a busy one is.
        busy = [starts[queue] for queue in filled]
        self._virtual_now = min(busy) if busy else max(starts.values(), default=self._virtual_now)

    def last_keys(self, lane: Lane) -> dict[int, str]:
        """For each rank, the key that was served last."""
        rounds = self._rounds.get(Scope(lane.queue, lane.task), {})
        return {rank: each.last_key for rank, each in rounds.items()}

    def sort(self, queue: str, groups: list[KeyGroup]) -> None:
        """Put the groups of several tasks in turn: those left in this round, then the next's."""
        rounds = self._rounds.get(Scope(queue), {})
        owed = {
            (group.rank, group.key)
            for group in groups
            if group.rank in rounds and rounds[group.rank].owes_turn_to(group)
        }
        groups.sort(key=lambda group: (group.rank, (group.rank, group.key) not in owed, group.key))

    def pass_turn(self, scope: Scope, group: KeyGroup, tasks: Set[str]) -> Operation[None]:
        """Note that the keys up to the group's have had their turn, with jobs of these tasks."""
        rounds = dict(self._rounds.get(scope, {}))  # The original shares the old one.
        _put_last(self._rounds, scope, rounds, _SCOPES_REMEMBERED)
        current = rounds.pop(group.rank, None)
        key: str | None = group.key
        if not current or group.key <= current.last_key:
            current = _Round(group.key, max(group.lane.newest, group.head), frozenset())
        elif not current.owes_turn_to(group):
            # A queue's keys come sorted with those of this round first. A task's come as stored.
            key = (yield from ready_index.skip_newer(group, current.newest)) if scope.task else None
        if key is not None:
            moved_on = _Round(key, current.newest, current.tasks | tasks)
            _put_last(rounds, group.rank, moved_on, _RANKS_REMEMBERED)


def _put_last(recent: dict[Any, Any], key: object, value: object, most: int) -> None:
    """Set an entry of a dictionary that forgets its oldest."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
