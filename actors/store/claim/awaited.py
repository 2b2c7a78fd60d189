"""Claiming the jobs that handlers are waiting for, into the slots that those handlers lend.

A handler that awaits `job.result()` does nothing with its slot. If every slot were taken by such
handlers, the jobs they wait for could never start. So each lends its slot: to the awaited job, or
to a child or dependency that this is in turn waiting for.

Workers that serve different tasks or queues can fill up with handlers that wait for each other's
jobs. So a handler that waits for another worker also lends to what other workers wait for from us.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from actors.model.states import SUSPECT_CRASHES, State
from actors.store import workers
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.scan import Scan
from actors.store.claim.take import take_chosen
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation, Query
from actors.store.transaction import Transaction

_MOST_FOLLOWED = 20  # Children or dependencies of one job.
_MOST_NEEDED = 5000

_JOBS = """
    SELECT id, state, queue, task, rank, key, crashes, token, costs FROM actors_jobs
    WHERE id IN :ids AND finished_at IS NULL"""
_CHILDREN = f"""
    SELECT id FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :id AND {{place}} > :after AND finished_at IS NULL
    ORDER BY {{place}} LIMIT {_MOST_FOLLOWED}"""
_DEPENDENCIES = f"""
    SELECT needs FROM actors_edges INDEXED BY actors_edges_open
    WHERE job_id = :id AND met = 0 LIMIT {_MOST_FOLLOWED}"""


class Loan(NamedTuple):
    """One slot on offer."""

    lender: int  # The id of the job whose handler waits.
    awaited: Sequence[int]
    last_borrower: int = 0  # Spares a search among children those that have had their turn.


class Unfinished(NamedTuple):
    id: int
    state: str
    queue: str
    task: str
    rank: int
    key: str
    crashes: int
    token: int | None
    costs: str | None


class Lent(NamedTuple):
    claimed: Claimed
    lender_of: dict[int, int]  # By the id of each job that was claimed.


def claim_awaited(tx: Transaction, request: ClaimRequest, loans: Sequence[Loan]) -> Operation[Lent]:
    """Claim at most one job for each loan. Limits apply as to any claim."""
    after = {job: loan.last_borrower for loan in loans for job in loan.awaited}
    needed = yield from find_needed(after.keys(), after)
    borrowers = {x.lender: [job for each in x.awaited for job in needed[each]] for x in loans}
    waiting_for_others = [
        jobs for jobs in borrowers.values() if any(_is_for_others(job, request) for job in jobs)
    ]
    if waiting_for_others:
        stranded = yield from _find_stranded(tx, request)
        for jobs in waiting_for_others:
            jobs += stranded
    groups = {
        job.id: _as_group(job)
        for jobs in borrowers.values()
        for job in jobs
        if job.state == State.PENDING and request.serves(job.queue, job.task)
        if job.rank <= request.max_rank
        if job.crashes < SUSPECT_CRASHES or request.takes_suspect
    }
    lent = Lent(Claimed(request.fairness), {})
    if not groups:
        return lent

    limiters, fairness = Limiters(tx, request.aliases), request.fairness.copy()
    yield from limiters.lock_and_read({group.lane for group in groups.values()})
    scan = Scan(limiters, request, fairness, Lines(limiters, request, ()))
    locker = Locker(limiters, request, fairness, (), lent.claimed)
    suspects = {x.id for jobs in borrowers.values() for x in jobs if x.crashes >= SUSPECT_CRASHES}
    groups = _one_for_each_batch(groups, suspects, limiters)
    by_lane: dict[Lane, list[KeyGroup]] = {}
    for group in groups.values():
        by_lane.setdefault(group.lane, []).append(group)
    for lane, same in by_lane.items():
        yield from locker.lock_first([(x, 1) for x in (yield from scan.sort_out(lane, same)).open])

    takes_suspect = request.takes_suspect
    chosen: list[KeyGroup] = []
    for lender, jobs in borrowers.items():
        for job in (job for job in jobs if job.id in groups):
            group, is_suspect = groups[job.id], job.crashes >= SUSPECT_CRASHES
            may_start = group.locked and scan.admits(group) and (takes_suspect or not is_suspect)
            if may_start and not group.taken and group.take(1):
                lent.lender_of[group.taken[0]] = lender
                chosen.insert(0 if is_suspect else len(chosen), group)  # A suspect comes first.
                takes_suspect &= not is_suspect
                break
    lent.claimed.holds = scan.holds
    locker.note_taken(chosen)
    yield from take_chosen(tx, request, chosen, lent.claimed)
    limiters.save()
    return lent


def _is_for_others(job: Unfinished, request: ClaimRequest) -> bool:
    if job.token:
        return workers.worker_of(job.token) != workers.worker_of(request.token)
    return not request.serves(job.queue, job.task)


def _find_stranded(tx: Transaction, request: ClaimRequest) -> Operation[list[Unfinished]]:
    """Pending jobs that we serve, and that are awaited on workers which do not."""
    waits = [
        (worker, job)
        for worker in (yield from workers.find_live(tx))
        for jobs in worker.waits.awaited.values()
        for job in jobs
    ]
    needed = yield from find_needed({job for _, job in waits}, {})
    stranded = {
        job
        for worker, awaited in waits
        for job in needed[awaited]
        if job.state == State.PENDING and request.serves(job.queue, job.task)
        if not worker.serves(job.queue, job.task)
    }
    return sorted(stranded)


def _as_group(job: Unfinished) -> KeyGroup:
    return KeyGroup.of_job(Lane(job.queue, job.task), job.rank, job.key, job.id)


def _one_for_each_batch(
    groups: dict[int, KeyGroup], suspects: Collection[int], limiters: Limiters
) -> dict[int, KeyGroup]:
    """An awaited job of a batch task waits for its group's next batch, unless it is a suspect."""
    kept, batched = {}, set()
    for job, group in sorted(groups.items()):
        if job not in suspects and limiters.policy(task=group.lane.task).batching:
            if group.name in batched:
                continue
            batched.add(group.name)
            group.is_single, group.head, group.cursor = False, 0, 0
        kept[job] = group
    return kept


def read_unfinished(ids: Collection[int]) -> Operation[dict[int, Unfinished]]:
    return {row[0]: Unfinished._make(row) for row in (yield _JOBS, {"ids": ids})}


def find_needed(
    awaited: Collection[int], children_after: Mapping[int, int]
) -> Operation[dict[int, list[Unfinished]]]:
    """For each awaited job, some jobs that have to run before it can end: itself, or others."""
    jobs: dict[int, Unfinished] = {}
    waits_for: dict[int, list[int]] = {}
    frontier = set(awaited)
    while frontier and len(jobs) < _MOST_NEEDED + len(awaited):
        found = yield from read_unfinished(frontier)
        jobs |= found
        stalled = [job for job in found.values() if job.state in (State.WAITING, State.BLOCKED)]
        replies = yield [_follow(job, children_after.get(job.id, 0)) for job in stalled]
        for job, rows in zip(stalled, replies, strict=True):
            if not rows and children_after.get(job.id):
                rows = yield _follow(job, 0)
            waits_for[job.id] = [each for (each,) in rows]
        frontier = {need for job in stalled for need in waits_for[job.id]} - jobs.keys()
    return {job: _leaves(job, jobs, waits_for) for job in awaited}


def _follow(job: Unfinished, after: int) -> Query:
    if job.state == State.WAITING:
        return _CHILDREN, {"id": job.id, "after": after}
    return _DEPENDENCIES, {"id": job.id}


def _leaves(
    top: int, jobs: Mapping[int, Unfinished], waits_for: Mapping[int, list[int]]
) -> list[Unfinished]:
    seen, stack = {top}, [top]
    while stack:
        new = set(waits_for.get(stack.pop(), ())) - seen
        seen |= new
        stack += new
    return [jobs[job] for job in sorted(seen) if job in jobs and job not in waits_for]
