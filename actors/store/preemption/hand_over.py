"""Storing the outcomes of victims, and claiming their heirs, in one transaction.

It claims nothing else, so no turn among queues or keys can give a victim's slot to another job.
"""

from collections.abc import Collection, Sequence

from actors.model.states import SUSPECT_CRASHES, State
from actors.model.work import Outcome
from actors.store.claim.awaited import Unfinished, read_unfinished
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.scan import Scan
from actors.store.claim.take import take_chosen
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
    jobs = [x for x in (yield from read_unfinished(heirs)).values() if _may_take(x, request)]
    if jobs and request.waits_for_locks:  # Limits are always locked before jobs.
        tx.lock([reservations.LOCK])
        yield from Limiters(tx, request.aliases).lock_and_read(jobs)
    if outcomes:
        yield from finish(tx, outcomes)
    result = Claimed(request.fairness)
    if not jobs:
        return result

    if request.waits_for_locks:  # Another claim may have locked one that it will not take.
        tx.defer(_WAIT_FOR_ROWS, {"ids": [job.id for job in jobs]})
    limiters = Limiters(tx, request.aliases)
    locked_by_others = yield from limiters.lock_and_read(jobs, wait=False)
    result.locked_out = bool(locked_by_others)
    groups = [as_group(x) for x in jobs if locked_by_others.isdisjoint(limiters.locks_of(x))]
    for group in groups:  # The heir of a batch task brings the rest of its batch.
        group.is_single = not limiters.policy(task=group.lane.task).batching
    locker = yield from admit_by_id(limiters, request, groups, result)
    chosen = [group for group in groups if group.taken]
    locker.note_taken(chosen)
    yield from take_chosen(tx, request, chosen, result)
    limiters.save()
    return result


def _may_take(job: Unfinished, request: ClaimRequest) -> bool:
    is_ready = job.state == State.PENDING and job.crashes < SUSPECT_CRASHES
    return is_ready and request.serves(job.queue, job.task) and job.rank <= request.max_rank


def as_group(job: Unfinished) -> KeyGroup:
    return KeyGroup.of_job(Lane(job.queue, job.task, job.rank), job.rank, job.key, job.id)


def admit_by_id(
    limiters: Limiters, request: ClaimRequest, groups: list[KeyGroup], result: Claimed
) -> Operation[Locker]:
    """Put each group's head in its `taken`, if its limiters admit it."""
    fairness = request.fairness.copy()
    scan = Scan(limiters, request, fairness, Lines(limiters, request, ()))
    locker = Locker(limiters, request, fairness, (), result)
    by_lane: dict[Lane, list[KeyGroup]] = {}
    for group in groups:
        by_lane.setdefault(group.lane, []).append(group)
    for lane, same in by_lane.items():
        open_groups = (yield from scan.sort_out(lane, same)).open
        yield from locker.lock_first([(group, 1) for group in open_groups])
        for group in open_groups:
            if group.locked and scan.admits(group):
                group.take(1)
    return locker
