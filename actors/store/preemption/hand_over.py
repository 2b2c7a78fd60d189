"""Storing the outcomes of victims, and claiming their heirs, in one transaction.

It claims nothing else, so no turn among queues or keys can give a victim's slot to another job.
"""

from collections.abc import Collection, Sequence

from actors.model.work import Outcome
from actors.store.claim.by_id import claim_by_id, read_unfinished
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.finish import finish
from actors.store.preemption import reservations
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_WAIT_FOR_ROWS = "SELECT 1 FROM actors_jobs WHERE id IN :ids ORDER BY id {lock}"


def finish_and_hand_over(
    tx: Transaction, outcomes: Sequence[Outcome], request: ClaimRequest, heirs: Collection[int]
) -> Operation[Claimed]:
    """Limits apply as to any claim. An heir that is held, or has started elsewhere, is left."""
    found, policies = (yield from read_unfinished(heirs)), request.outlook.policies
    jobs = [job for job in found.values() if job.is_wanted_by(request) and not job.is_suspect]
    if jobs and request.waits_for_locks:  # Limits are always locked before jobs.
        tx.lock([reservations.LOCK])
        tx.lock([name for job in jobs for name in policies.rules(job.queue, job.task).locks])
    if outcomes:
        yield from finish(tx, outcomes)
    if jobs and request.waits_for_locks:  # Another claim may have locked one that it will not take.
        tx.defer(_WAIT_FOR_ROWS, {"ids": [job.id for job in jobs]})
    result = Claimed()
    yield from claim_by_id(tx, request, result, [[job] for job in jobs], leads_batch=True)
    return result
