"""A dry run of a claim: which jobs it would take, if it had slots. It locks and writes nothing."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from actors.model.limiter import Limiter
from actors.store.claim import look
from actors.store.claim.admission import Admission
from actors.store.claim.by_id import ById, Unfinished
from actors.store.claim.choose import choose
from actors.store.claim.claim import make_offers, spare_for
from actors.store.claim.lines import Lines
from actors.store.claim.lock import Locked, lock
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest, Trials
from actors.store.claim.settle import settle
from actors.store.limits.stored import ScopeKey
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_MOST_TRIES = 20


class Urgent(NamedTuple):
    """A job that could start."""

    rank: int
    id: int
    task: str


class DryRun:
    """Each choice counts against the limits of the next, since all share unsaved limiters."""

    def __init__(self, tx: Transaction) -> None:
        self.holds: list[float] = []
        """The seconds until each limit that held a job may open."""
        self._tx = tx
        self._limiters: dict[ScopeKey, Limiter] = {}
        self._spoken_for: set[int] = set()

    def count_as_started(
        self, request: ClaimRequest, jobs: Collection[Unfinished]
    ) -> Operation[None]:
        by_id = ById(self._tx, request._replace(local_capacity={}))
        yield from by_id.lock(jobs, only_reads=True, leads_batch=True)
        for job in jobs:
            by_id.admit(job)
        self._limiters = by_id.gate.limiters.made
        self._spoken_for.update(job.id for job in jobs)
        for batches in by_id.gate.batches.values():
            self._spoken_for.update(job for batch in batches for job in batch.jobs)

    def choose(self, request: ClaimRequest) -> Operation[list[Urgent]]:
        """The most urgent come first. It claims from an outlook of its own, until it is full."""
        outlook, result = Outlook(request.aliases), Claimed()
        request = request._replace(outlook=outlook, trials=Trials())
        outlook.begin(request.now)
        chosen: list[Urgent] = []
        for _ in range(_MOST_TRIES):
            yield from look.look_first(self._tx, request)
            lanes = request.lanes()
            for lane in lanes:
                lane.named.clear()  # No job is stopped for a suspect.
            offers = make_offers(request, lanes, Counter())
            wanted = {
                group: jobs + len(self._spoken_for)
                for offer, _ in offers
                for group, jobs in offer.used.items()
            }
            locked = yield from lock(self._tx, request, lanes, wanted, only_reads=True)
            self._pass_over_spoken_for(outlook, locked)
            locked.limiters.made = self._limiters

            gate = Admission(request, locked, Lines(locked.limiters, request, lanes))
            choose(request, gate, request.slots, Counter())
            new = [Urgent(x.rank, n, x.lane.task) for x, y in gate.started.items() for n in y]
            chosen, result.has_more = chosen + new, False
            wasted = settle(request, gate, result, has_free_slots=True) + locked.missed
            outlook.spare = spare_for(request.slots, outlook.spare, wasted + gate.too_costly)
            request = _less(request, new)
            if not (request.slots and (result.has_more or look.has_more_to_see(request))):
                break
        outlook.note_opening(result.holds)
        self.holds += result.holds.values()
        return sorted(chosen, key=lambda job: job.rank)

    def _pass_over_spoken_for(self, outlook: Outlook, locked: Locked) -> None:
        for group, count in locked.jobs.items() if self._spoken_for else ():
            kept = [n for n, job in enumerate(group.jobs[:count]) if job not in self._spoken_for]
            if len(kept) == count:
                continue
            if not kept:
                outlook.move_on({group: count})
            else:
                group.jobs[:count] = [group.jobs[n] for n in kept]
                group.details = [group.details[n] for n in kept if n < len(group.details)]
            locked.jobs[group] = len(kept)


def _less(request: ClaimRequest, jobs: list[Urgent]) -> ClaimRequest:
    capacity = {
        cap: most - sum([job.task in cap.tasks for job in jobs])
        for cap, most in request.local_capacity.items()
    }
    return request._replace(slots=request.slots - len(jobs), local_capacity=capacity)
