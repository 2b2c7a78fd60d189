"""The scheduler's part in preemption: when to look for victims, and who is to have their slots.

The choice itself is made in `store/preemption/victims.py`. A worker with no preemptible task has
none of this.
"""

import logging
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.model.states import Phase
from actors.model.validation import printable
from actors.model.work import Claim
from actors.store.claim.request import ClaimRequest
from actors.store.preemption.dry_run import Urgent
from actors.store.preemption.victims import (
    Candidate,
    choose_victims,
    find_urgent_lanes,
    look_for_urgent,
)
from actors.tasks.task import AnyTask
from actors.worker.lease import Lease
from actors.worker.slots import Slots

logger = logging.getLogger("actors")

SECONDS_TO_STOP = 5.0
"""A victim that takes longer is no longer counted on, and another is stopped for its heir."""
_POLL_SECONDS = 0.5
# The rest between looks is this many times as long as the last one took, within these bounds.
_REST, _SHORTEST_REST, _LONGEST_REST = 10, 0.05, 0.5


class _Victim(NamedTuple):
    heir: Urgent
    overdue_at: float


class Preemption:
    def __init__(self, lease: Lease, slots: Slots, tasks: Mapping[str, AnyTask]) -> None:
        self.look_at = math.inf
        """When `find_victims` is next to be called."""
        self._lease = lease
        self._clock = lease.store.clock
        self._slots = slots
        self._tasks = tasks
        self._preemptible = frozenset(name for name, x in tasks.items() if x.policy.preemptible)
        self._victims: dict[Claim, _Victim] = {}  # Until their slots have been handed over.
        self._rests_until = -math.inf

    def look_soon(self) -> None:
        """Jobs have become ready, started or ended."""
        self.look_at = min(self.look_at, self._rests_until)

    async def find_victims(self, request: ClaimRequest) -> list[Claim]:
        """The attempts that are now to be stopped. The request is that for a claim."""
        self.look_at, began = math.inf, self._clock.now()
        if not (tasks := self._tasks_without_room(request)):
            return []
        self._rests_until = began + _SHORTEST_REST
        if not (candidates := self._candidates(began)):
            return []

        self.look_at = self._rests_until  # Should the store fail.
        choice = None
        await self._lease.call(look_for_urgent, request, write=False)
        request.outlook.commit(self._clock.now() - began)
        request = request._replace(tasks=tasks)
        if find_urgent_lanes(request, candidates):
            choice = await self._lease.call(choose_victims, request, list(candidates))

        now = self._clock.now()
        self._rests_until = now + min(max(_REST * (now - began), _SHORTEST_REST), _LONGEST_REST)
        wait = self._clock.poll_interval(_POLL_SECONDS)
        self.look_at = max(
            now + min(wait, choice.look_again_in if choice else wait), self._rests_until
        )
        if not choice:
            return []
        for victim, heir in choice.heirs.items():
            self._victims[candidates[victim]] = _Victim(heir, now + victim.time_to_stop)
            if not victim.is_stopping:
                task = printable(victim.task)
                logger.info("job %d (%s) is preempted for job %d", victim.id, task, heir.id)
        return [candidates[victim] for victim in choice.heirs if not victim.is_stopping]

    def _tasks_without_room(self, request: ClaimRequest) -> Collection[str]:
        """All if no slot is free. Otherwise those that need a child process, if none is."""
        if not request.slots:
            return request.tasks
        full = [cap for cap, capacity in request.local_capacity.items() if capacity <= 0]
        return {task for cap in full if cap.is_lent for task in cap.tasks}

    def _candidates(self, now: float) -> dict[Candidate, Claim]:
        candidates = {}
        for claim in self._slots.sole_holders():
            origin, victim = claim.origin, self._victims.get(claim)
            time_to_stop = victim.overdue_at - now if victim else SECONDS_TO_STOP
            if origin.task in self._preemptible and claim.phase != Phase.ABORT and time_to_stop > 0:
                job = claim.id, origin.token, origin.queue, origin.task, origin.rank
                times = claim.run_at, origin.claimed_at, time_to_stop
                candidates[Candidate(*job, *times, is_stopping=bool(victim))] = claim
        return candidates

    def heirs(self, finishing: Collection[Claim], slots: int) -> dict[Claim, int]:
        """By victim, the jobs to claim in the transaction that finishes these."""
        heirs: dict[Claim, int] = {}
        batched = set()  # Two batches of a task could overlap, so they go one to a transaction.
        for claim, (heir, _) in self._victims.items():
            has_ended = claim in finishing or claim not in self._slots.claims
            if has_ended and len(heirs) < slots and heir.task not in batched:
                heirs[claim] = heir.id
                if self._tasks[heir.task].batching:
                    batched.add(heir.task)
        return heirs

    def forget(self, victims: Collection[Claim]) -> None:
        """Their slots have been offered to their heirs."""
        for claim in victims:
            del self._victims[claim]
