"""Choosing victims: finding the jobs that lack only a slot, and a running job to stop for each.

A worker with no slot to spare offers its preemptible jobs as candidates. Then:

1. Lanes are found whose first job outranks a candidate of their queue. As a rule there are none,
   and the worker's outlook shows that.
2. Lanes are left out that another worker has a free slot for.
3. A dry run says which jobs could start. Those that have a reservation are left out.
4. Each of those gets a victim, the lowest and newest first, and a reservation.

Under ageing, a candidate has the level that it had reached when it started. A pending job has only
its own priority: ageing gives it the next free slot, and stops no other job.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.model.limiter import Limiter
from actors.store.claim import look
from actors.store.claim.by_id import Unfinished, read_unfinished
from actors.store.claim.groups import Lane
from actors.store.claim.request import ClaimRequest, LocalCap
from actors.store.limits.stored import ScopeKey
from actors.store.preemption import reservations
from actors.store.preemption.dry_run import Urgent, dry_run
from actors.store.preemption.reservations import Reservation
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable, together
from actors.store.transaction import Transaction
from actors.store.workers import LiveWorker, find_live_with_jobs, worker_of

_MOST_AT_ONCE = 500  # In one queue.


class Candidate(NamedTuple):
    """A running job that may be stopped."""

    id: int
    token: int
    queue: str
    task: str
    rank: int
    ready_since: float
    started_at: float
    time_to_stop: float = 0.0
    """How long an heir would wait for it, before another victim is sought."""
    is_stopping: bool = False
    """Whether it is a victim already. If its heir has started elsewhere, it can have another."""

    def level(self, ageing: float | None) -> int:
        waited = max(0.0, self.started_at - self.ready_since)
        return self.rank - (int(waited / ageing) if ageing else 0)


class Choice(NamedTuple):
    heirs: dict[Candidate, Urgent]
    look_again_in: float


@reads_clock_itself
def look_for_urgent(tx: Transaction, request: ClaimRequest) -> Operation[None]:
    """Bring the worker's outlook up to date, as no claim does while its slots are full."""
    request.outlook.begin(request.now)
    yield from look.look_first(tx, request)


def find_urgent_lanes(request: ClaimRequest, candidates: Collection[Candidate]) -> list[Lane]:
    """Those in view whose first job outranks a candidate."""
    lowest = {x.queue: x.rank for x in sorted(candidates, key=lambda x: x.rank)}
    lanes = [x for x in request.lanes() if x.windows and request.serves(x.queue, x.task)]
    allowed = [lane for lane in lanes if lane.queue in lowest and lane.rank <= request.max_rank]
    return [lane for lane in allowed if lane.rank < lowest[lane.queue]]


@repeatable
def choose_victims(
    tx: Transaction, request: ClaimRequest, candidates: Collection[Candidate]
) -> Operation[Choice]:
    """It waits for no lock, so a frozen worker cannot hold up this one's other work."""
    tx.try_lock([reservations.LOCK])
    stored, workers = yield from together(reservations.read(tx), find_live_with_jobs(tx))
    if tx.dialect.concurrent and reservations.LOCK not in tx.locks:
        return Choice({}, 0.0)
    # One whose victim has not been told was made by a call that lost its reply.
    not_told = {(x.id, x.token) for x in candidates if not x.is_stopping}
    kept = [
        x for x in stored if worker_of(x.token) in workers and (x.victim, x.token) not in not_told
    ]
    others = [x for n, x in workers.items() if n != worker_of(request.token) and not x.is_draining]
    urgent = find_urgent_lanes(request, candidates)
    lanes = [lane for lane in urgent if not any(_has_room(each, lane) for each in others)]

    heirs = yield from read_unfinished([each.heir for each in kept])
    matcher = _Matcher(
        request, candidates, {x.victim: heirs[x.heir] for x in kept if x.heir in heirs}
    )
    for queue in sorted({lane.queue for lane in lanes}):
        yield from matcher.match(tx, queue, {lane.task for lane in lanes if lane.queue == queue})
    if new := matcher.heirs.items():
        made = [Reservation(job.id, x.id, x.token, tx.now + x.time_to_stop) for x, job in new]
        reservations.write(tx, kept, made)
    waits = [*matcher.holds, *[each.lapses_at - tx.now for each in kept]]
    may_be_more = new or len(lanes) < len(urgent)  # More than that other worker has slots for.
    return Choice(matcher.heirs, 0.0 if may_be_more else min(waits, default=math.inf))


def _has_room(worker: LiveWorker, lane: Lane) -> bool:
    is_able = worker.serves(lane.queue, lane.task) and -lane.rank >= worker.min_priority
    return is_able and not (worker.is_full or worker.is_at_own_cap(lane.task))


class _Matcher:
    def __init__(
        self,
        request: ClaimRequest,
        candidates: Collection[Candidate],
        reserved: dict[int, Unfinished],
    ) -> None:
        """`reserved` has the heirs of all workers, by victim."""
        self.heirs: dict[Candidate, Urgent] = {}
        self.holds: list[float] = []
        self._request = request
        self._reserved = reserved.values()
        self._candidates = [each for each in candidates if each.id not in reserved]
        self._limiters: dict[ScopeKey, Limiter] = {}
        # What this worker's own caps will allow, once the heirs so far have started.
        self._capacity = dict(request.local_capacity)
        for each in candidates:
            if each.id in reserved:
                self._capacity = self._capacity_after(each, reserved[each.id].task)

    def match(self, tx: Transaction, queue: str, tasks: Collection[str]) -> Operation[None]:
        ageing = self._request.outlook.policies.of(queue).ageing
        candidates = sorted(
            (each for each in self._candidates if each.queue == queue),
            key=lambda x: (x.is_stopping, x.level(ageing), x.started_at, x.id),
            reverse=True,
        )[:_MOST_AT_ONCE]
        if not candidates:
            return
        rank = min(self._request.max_rank, max(x.level(ageing) for x in candidates) - 1)
        request = self._request._replace(queues=[queue], tasks=tasks, max_rank=rank)
        for job in (yield from self._find_jobs(tx, request, candidates)):
            for victim in (x for x in candidates if x.level(ageing) > job.rank):
                capacity = self._capacity_after(victim, job.task)
                if all(left >= 0 for cap, left in capacity.items() if job.task in cap.tasks):
                    self.heirs[victim], self._capacity = job, capacity
                    candidates.remove(victim)
                    break

    def _find_jobs(
        self, tx: Transaction, request: ClaimRequest, candidates: Sequence[Candidate]
    ) -> Operation[list[Urgent]]:
        """Heirs are still pending. So they take part, and count against limits like any job."""
        heirs = [job for job in self._reserved if job.is_wanted_by(request)]
        capacity = dict(self._capacity)
        for cap in capacity:
            capacity[cap] += sum([job.task in cap.tasks for job in heirs])
            capacity[cap] += sum([cap.is_lent and job.task in cap.tasks for job in candidates])
        request = request._replace(slots=len(candidates) + len(heirs), local_capacity=capacity)
        jobs, holds = yield from dry_run(tx, request, self._limiters)
        self.holds += holds
        # A newer job that has taken an heir's place under a limit waits for that victim's slot.
        ids = {heir.id for heir in heirs}
        displaced = Counter(heir.task for heir in heirs)
        displaced.subtract(job.task for job in jobs if job.id in ids)
        found = []
        for job in (each for each in jobs if each.id not in ids):
            displaced[job.task] -= 1
            if displaced[job.task] < 0:
                found.append(job)
        return found

    def _capacity_after(self, victim: Candidate, task: str) -> dict[LocalCap, int]:
        """A child process goes from victim to heir as a slot does, unlike a place under a cap."""
        return {
            cap: left - (task in cap.tasks and not (cap.is_lent and victim.task in cap.tasks))
            for cap, left in self._capacity.items()
        }
