"""Storing the outcomes of victims, and claiming their heirs, in one transaction.

It claims nothing else, so no turn among queues or keys can give a victim's slot to another job.
"""

from collections.abc import Collection, Sequence

from actors.model.work import Outcome
from actors.store.claim.by_id import ClaimById, read_unfinished
from actors.store.claim.lines import Lines
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.jobs.finish import finish
from actors.store.limits.limiters import Limiters
from actors.store.preemption import reservations
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_WAIT_FOR_ROWS = "SELECT 1 FROM actors_jobs WHERE id IN :ids ORDER BY id {lock}"


def finish_and_hand_over(
    tx: Transaction, outcomes: Sequence[Outcome], request: ClaimRequest, heirs: Collection[int]
) -> Operation[Claimed]:
    """Limits apply as to any claim. An heir that is held, or has started elsewhere, is left.

    The result has no plan, since the old one has moved on past the victims' places.
    """
    found = yield from read_unfinished(heirs)
    jobs = [job for job in found.values() if job.is_wanted_by(request) and not job.is_suspect]
    if jobs and request.waits_for_locks:  # Limits are always locked before jobs.
        tx.lock([reservations.LOCK])
        yield from Limiters(tx, request.aliases).lock_and_read(jobs)
    if outcomes:
        yield from finish(tx, outcomes)
    if not jobs:
        return Claimed(request.fairness)

    if request.waits_for_locks:  # Another claim may have locked one that it will not take.
        tx.defer(_WAIT_FOR_ROWS, {"ids": [job.id for job in jobs]})
    limiters = Limiters(tx, request.aliases)
    locked_by_others = yield from limiters.lock_and_read(jobs, wait=False)
    jobs = [job for job in jobs if locked_by_others.isdisjoint(limiters.locks_of(job))]
    by_id = ClaimById(limiters, request, Lines(limiters, request, ()))
    yield from by_id.lock(jobs)
    for job in jobs:
        by_id.admit(job)
    result = yield from by_id.take()
    result.locked_out = bool(locked_by_others)
    return result
