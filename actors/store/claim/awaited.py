"""Claiming the jobs that handlers are waiting for, into the slots that those handlers lend.

A handler that awaits `job.result()` does nothing with its slot. If every slot were taken by such
handlers, the jobs they wait for could never start. So each lends its slot: to the awaited job, or
to a child, a dependency or an earlier job of its ordered key that this is in turn waiting for.

Workers that serve different tasks or queues can fill up with handlers that wait for each other's
jobs. So a handler that waits for another worker also lends to what other workers wait for from us.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from actors.model.limiter import NAMED
from actors.model.states import State
from actors.store import workers
from actors.store.claim import ordered_keys
from actors.store.claim.by_id import Unfinished, claim_by_id, read_unfinished
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.limits.policies import Policies
from actors.store.limits.reading import read_policies
from actors.store.sql.operation import Operation, Query
from actors.store.transaction import Transaction

_MOST_FOLLOWED = 20  # Children or dependencies of one job.
_MOST_NEEDED = 5000

_CHILDREN = f"""
    SELECT id FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :id AND {{place}} > :after AND finished_at IS NULL
    ORDER BY {{place}} LIMIT {_MOST_FOLLOWED}"""
_TASKS = "SELECT DISTINCT task FROM actors_jobs WHERE id IN :ids AND (state = 'running') IS TRUE"
_DEPENDENCIES = f"""
    SELECT needs FROM actors_edges INDEXED BY actors_edges_open
    WHERE job_id = :id AND met = 0 LIMIT {_MOST_FOLLOWED}"""


class Loan(NamedTuple):
    """One slot on offer."""

    lender: int  # The id of the job whose handler waits.
    awaited: Sequence[int]
    last_borrower: int = 0  # Spares a search among children those that have had their turn.


class Lent(NamedTuple):
    claimed: Claimed
    lender_of: dict[int, int]  # By the id of each job that was claimed.


def claim_awaited(tx: Transaction, request: ClaimRequest, loans: Sequence[Loan]) -> Operation[Lent]:
    """Claim at most one job for each loan. Limits apply as to any claim."""
    after = {job: loan.last_borrower for loan in loans for job in loan.awaited}
    needed = yield from _find_borrowers(after.keys(), after, request.outlook.policies)
    borrowers = {x.lender: [job for each in x.awaited for job in needed[each]] for x in loans}
    if abroad := [x for x in borrowers.values() if any(_is_for_others(job, request) for job in x)]:
        stranded = yield from find_stranded(tx, request)
        for jobs in abroad:
            jobs += stranded
    result, choices = Claimed(), list(borrowers.values())
    if not (tasks := {job.task for jobs in choices for job in jobs if job.is_wanted_by(request)}):
        return Lent(result, {})
    policies = yield from read_policies(request.outlook.policies)
    suspended = yield from find_suspended(tx, policies, tasks, borrowers.keys())
    claimed = yield from claim_by_id(
        tx, request, result, choices, may_wait=request.waits_for_locks, suspended=suspended
    )
    return Lent(result, {job: x for job, x in zip(claimed, borrowers, strict=True) if job})


def find_suspended(
    tx: Transaction, policies: Policies, tasks: Iterable[str], known: Iterable[int] = ()
) -> Operation[set[str]]:
    """Those of these tasks' named caps under which a handler awaits another job.

    They keep no line. Saving up for a large job could keep the awaited one out, and then none of
    the three would ever end. `known` are such handlers that no heartbeat may have told of yet.
    """
    names = {name for task in tasks for name in policies.named_limits_of(task)}
    if not (caps := {name for name in names if policies.of(NAMED, name).has_caps}):
        return set()
    live = yield from workers.find_live(tx)
    waiting = {*known, *(job for worker in live for job in worker.waits.awaited)}
    rows = (yield _TASKS, {"ids": waiting}) if waiting else ()
    return caps.intersection(name for (task,) in rows for name in policies.named_limits_of(task))


def claim_stranded(
    tx: Transaction, request: ClaimRequest, suspended: Collection[str], result: Claimed
) -> Operation[bool]:
    """Jobs that handlers on other workers await go ahead of any large job that is before them.

    That job may be waiting for the room which those very handlers have. False if none can start.
    """
    choices = [(yield from find_stranded(tx, request))] * request.slots
    return any((yield from claim_by_id(tx, request, result, choices, suspended=suspended)))


def _is_for_others(job: Unfinished, request: ClaimRequest) -> bool:
    if job.token:
        return workers.worker_of(job.token) != workers.worker_of(request.token)
    return not request.serves(job.queue, job.task)


def find_stranded(tx: Transaction, request: ClaimRequest) -> Operation[list[Unfinished]]:
    """Pending jobs that we serve, and that are awaited on workers which do not."""
    waits = [
        (worker, job)
        for worker in (yield from workers.find_live(tx))
        for jobs in worker.waits.awaited.values()
        for job in jobs
    ]
    needed = yield from _find_borrowers({job for _, job in waits}, {}, request.outlook.policies)
    stranded = {
        job
        for worker, awaited in waits
        for job in needed[awaited]
        if job.state == State.PENDING and request.serves(job.queue, job.task)
        if not worker.serves(job.queue, job.task)
    }
    return sorted(stranded)


def _find_borrowers(
    awaited: Collection[int], children_after: Mapping[int, int], policies: Policies
) -> Operation[dict[int, list[Unfinished]]]:
    """`find_needed`, and for those that are ordered, what the job with the turn needs."""
    needed = yield from find_needed(awaited, children_after)
    keyed = {job for jobs in needed.values() for job in jobs if job.key and not job.token}
    keys = {job: (policies.own_name(job.task), job.key) for job in keyed}
    # A dead job needs no slot, whether or not it holds its key.
    turns = yield from ordered_keys.find_turns(keys.values(), policies, counts_dead=False)
    turn_of = {x: turn.id for x in keyed if (turn := turns.get(keys[x])) and turn.id != x.id}
    ahead = yield from find_needed(set(turn_of.values()), {})
    for jobs in needed.values():
        jobs += [each for job in jobs if job in turn_of for each in ahead[turn_of[job]]]
    return needed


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
