"""Choosing victims: finding the jobs that lack only a slot, and a running job to stop for each.

A worker with no slot to spare offers its preemptible jobs as candidates. Then:

1. Lanes are found whose first job outranks a candidate of their queue. As a rule there are none,
   and the worker's outlook shows that.
2. Lanes are left out that another worker has a free slot for.
3. Jobs that have a reservation count as started, and a dry run says which others could start.
4. Each of those gets a victim, the lowest and newest first, and a reservation.

Under ageing, a candidate has the level that it had reached when it started. A pending job has only
its own priority: ageing gives it the next free slot, and stops no other job.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from actors.model.states import Phase
from actors.store.claim import look
from actors.store.claim.by_id import read_unfinished
from actors.store.claim.request import ClaimRequest, LocalCap
from actors.store.limits.running import HAS_SLOT
from actors.store.preemption import reservations
from actors.store.preemption.dry_run import DryRun, Urgent
from actors.store.preemption.reservations import Reservation
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable, together
from actors.store.transaction import Transaction
from actors.store.workers import LiveWorker, find_live_with_jobs, worker_of

_MOST_AT_ONCE = 500  # In one queue.

_LOWER = f"""
    SELECT id, token, queue, task, rank, run_at, started_at FROM actors_jobs
    INDEXED BY actors_running WHERE state = 'running' AND rank > :rank AND task IN :tasks
        AND phase < {Phase.ABORT.value} AND {HAS_SLOT}"""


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


class Offer(NamedTuple):
    candidates: Sequence[Candidate]
    gives_way_in: Collection[str]
    """Preemptible tasks. If another worker runs a lower job of one, that worker is to go first."""


class Match(NamedTuple):
    victim: Candidate
    heir: Urgent


class Choice(NamedTuple):
    matches: Sequence[Match] = ()
    look_again_in: float = math.inf
    has_given_way: bool = False


class UrgentLane(NamedTuple):
    queue: str
    task: str
    rank: int  # Its best.


@reads_clock_itself
def look_for_urgent(tx: Transaction, request: ClaimRequest) -> Operation[None]:
    """Bring the worker's outlook up to date, as no claim does while its slots are full."""
    request.outlook.begin(request.now)
    yield from look.look_first(tx, request)


def find_urgent_lanes(request: ClaimRequest, offer: Offer) -> list[UrgentLane]:
    """Those in view whose first job outranks a candidate."""
    lowest: dict[str, int] = {}
    for each in offer.candidates:
        lowest[each.queue] = max(each.rank, lowest.get(each.queue, each.rank))
    lanes = [UrgentLane(*x.name, min(x.windows)) for x in request.lanes() if x.windows]
    return [
        lane
        for lane in lanes
        if lane.queue in lowest and request.serves(lane.queue, lane.task)
        if lane.rank < lowest[lane.queue] and lane.rank <= request.max_rank
    ]


@repeatable
def choose_victims(
    tx: Transaction, request: ClaimRequest, offer: Offer, lanes: list[UrgentLane]
) -> Operation[Choice]:
    """It waits for no lock, so a frozen worker cannot hold up this one's other work."""
    tx.try_lock([reservations.LOCK])
    stored, workers = yield from together(reservations.read(tx), find_live_with_jobs(tx))
    if tx.dialect.concurrent and reservations.LOCK not in tx.locks:
        return Choice(look_again_in=0.0)
    # One whose victim has not been told was made by a call that lost its reply.
    not_told = {(x.id, x.token) for x in offer.candidates if not x.is_stopping}
    kept = [
        x for x in stored if worker_of(x.token) in workers and (x.victim, x.token) not in not_told
    ]
    return (yield from _Matcher(tx, request, offer, workers, kept).match(lanes))


class _Matcher:
    def __init__(
        self,
        tx: Transaction,
        request: ClaimRequest,
        offer: Offer,
        workers: Mapping[int, LiveWorker],
        reserved: Sequence[Reservation],
    ) -> None:
        self._tx = tx
        self._request = request
        self._offer = offer
        self._own_id = worker_of(request.token)
        self._others = {n: x for n, x in workers.items() if n != self._own_id and not x.is_draining}
        self._reserved = reserved
        self._victims = {each.victim for each in reserved}
        self._dry_run = DryRun(tx)
        # What this worker's own caps will allow, once the heirs so far have started.
        self._capacity = dict(request.local_capacity)
        self._matches: list[Match] = []
        self._has_given_way = False

    def match(self, lanes: list[UrgentLane]) -> Operation[Choice]:
        now = self._tx.now
        waits = [each.lapses_at - now for each in self._reserved]
        lacking_slots = [lane for lane in lanes if not self._has_room_elsewhere(lane)]
        if len(lacking_slots) < len(lanes):
            waits.append(0.0)  # There may be more jobs than that worker has slots.
        if lacking_slots and self._reserved:
            yield from self._count_heirs()
        for queue in sorted({lane.queue for lane in lacking_slots}):
            yield from self._match_in(queue, [x for x in lacking_slots if x.queue == queue])

        if new := [
            Reservation(heir.id, victim.id, victim.token, now + victim.time_to_stop)
            for victim, heir in self._matches
        ]:
            reservations.write(self._tx, self._reserved, new)
        if new or self._has_given_way:
            waits.append(0.0)
        soonest = min([*waits, *self._dry_run.holds], default=math.inf)
        return Choice(self._matches, soonest, self._has_given_way)

    def _has_room_elsewhere(self, lane: UrgentLane) -> bool:
        return any(
            not (worker.is_full or worker.is_at_own_cap(lane.task))
            for worker in self._others.values()
            if worker.serves(lane.queue, lane.task) and -lane.rank >= worker.min_priority
        )

    def _count_heirs(self) -> Operation[None]:
        heirs = yield from read_unfinished([each.heir for each in self._reserved])
        yield from self._dry_run.count_as_started(self._request, heirs.values())
        tasks = {each.id: each.task for each in self._offer.candidates}
        for each in self._reserved:
            if each.victim in tasks and each.heir in heirs:
                self._count_against_caps(tasks[each.victim], heirs[each.heir].task)

    def _match_in(self, queue: str, lanes: list[UrgentLane]) -> Operation[None]:
        ageing = self._request.outlook.policies.of(queue).ageing
        candidates = sorted(
            (x for x in self._offer.candidates if x.queue == queue and x.id not in self._victims),
            key=lambda x: (x.is_stopping, x.level(ageing), x.started_at, x.id),
            reverse=True,
        )[:_MOST_AT_ONCE]
        if not (jobs := (yield from self._find_jobs(lanes, candidates, ageing))):
            return
        lower = yield from self._find_lower_elsewhere(queue, candidates, ageing)
        for job in jobs:
            outranked = (x for x in candidates if x.level(ageing) > job.rank)
            if not (victim := next((x for x in outranked if self._makes_room(x, job)), None)):
                continue
            levels = [level for worker, level in lower if worker.serves(queue, job.task)]
            if not victim.is_stopping and any(level > victim.level(ageing) for level in levels):
                self._has_given_way = True
                continue
            candidates.remove(victim)
            self._count_against_caps(victim.task, job.task)
            self._matches.append(Match(victim, job))

    def _find_jobs(
        self, lanes: list[UrgentLane], candidates: list[Candidate], ageing: float | None
    ) -> Operation[list[Urgent]]:
        if not candidates:
            return []
        capacity = dict(self._capacity)
        for each in candidates:
            for cap in self._passed_on_by(each.task):
                capacity[cap] += 1
        request = self._request._replace(
            slots=len(candidates),
            queues=[lanes[0].queue],
            tasks={lane.task for lane in lanes},
            max_rank=min(self._request.max_rank, max(x.level(ageing) for x in candidates) - 1),
            local_capacity=capacity,
        )
        return (yield from self._dry_run.choose(request))

    def _find_lower_elsewhere(
        self, queue: str, candidates: list[Candidate], ageing: float | None
    ) -> Operation[list[tuple[LiveWorker, int]]]:
        """Other workers, each with the level of its lowest candidate in the queue."""
        if not (self._others and self._offer.gives_way_in):
            return []
        highest = min(each.level(ageing) for each in candidates)
        rows = yield _LOWER, {"rank": highest, "tasks": self._offer.gives_way_in}
        lowest: dict[int, int] = {}
        for job in (Candidate(*row) for row in rows):
            if job.queue == queue and job.id not in self._victims:
                worker = worker_of(job.token)
                lowest[worker] = max(job.level(ageing), lowest.get(worker, highest))
        return [(self._others[n], level) for n, level in lowest.items() if n in self._others]

    # A child process goes from victim to heir as a slot does, unlike a place under another cap.

    def _passed_on_by(self, task: str) -> list[LocalCap]:
        return [cap for cap in self._capacity if cap.is_lent and task in cap.tasks]

    def _makes_room(self, victim: Candidate, job: Urgent) -> bool:
        freed = self._passed_on_by(victim.task)
        caps = [cap for cap in self._capacity if job.task in cap.tasks]
        return all(self._capacity[cap] + (cap in freed) > 0 for cap in caps)

    def _count_against_caps(self, victim_task: str, heir_task: str) -> None:
        freed = self._passed_on_by(victim_task)
        for cap in self._capacity:
            if heir_task in cap.tasks and cap not in freed:
                self._capacity[cap] -= 1
