"""What time alone brings about: jobs fall due or expire."""

import math

from actors.model.states import FINISHED, SUSPECT_CRASHES
from actors.model.work import Placement
from actors.store.followups import Followup
from actors.store.jobs import dependencies
from actors.store.jobs.transitions import Transitions
from actors.store.journal import steps
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.workflows import aborts, waits

_BATCH = 2000

_NEXT = """
    SELECT (SELECT min(run_at) FROM actors_jobs WHERE state = 'scheduled'),
        (SELECT min(expires_at) FROM actors_jobs WHERE expires_at IS NOT NULL),
        (SELECT min(due_at) FROM actors_steps WHERE state = 'awaited' AND due_at IS NOT NULL),
        (SELECT 0 FROM actors_followups ORDER BY id LIMIT 1),
        (SELECT min(checked) FROM actors_edges WHERE checked = 0)"""
_DUE = """
    SELECT id FROM actors_jobs WHERE state = 'scheduled' AND run_at <= :now
    ORDER BY run_at LIMIT :limit {skip}"""
_PROMOTE = """
    UPDATE actors_jobs SET state = 'pending' WHERE id IN :ids
    RETURNING id, crashes, queue, task, rank, key"""
_EXPIRED = """
    SELECT id FROM actors_jobs WHERE expires_at IS NOT NULL AND expires_at <= :now
    ORDER BY expires_at LIMIT :limit"""
_UNCHECKED = "SELECT job_id, needs FROM actors_edges WHERE checked = 0 LIMIT :limit {skip}"
_FREE_STATES = "SELECT id, state FROM actors_jobs WHERE id IN :ids {skip}"
_CHECK = """
    UPDATE actors_edges SET checked = 1
    WHERE (job_id, needs) IN (SELECT job_id, needs FROM {rows})"""
_FOLLOWUPS = "SELECT id, job_id, kind FROM actors_followups ORDER BY id LIMIT :limit {skip}"
_DELETE_FOLLOWUPS = "DELETE FROM actors_followups WHERE id IN :ids"


def promote(tx: Transaction) -> Operation[bool]:
    if due := [each for (each,) in (yield _DUE, {"now": tx.now, "limit": _BATCH})]:
        for job, crashes, queue, task, rank, key in (yield _PROMOTE, {"ids": due}):
            tx.move(Placement(queue, task), "scheduled", "pending")
            tx.note_ready((queue, task, rank, key), job, is_suspect=crashes >= SUSPECT_CRASHES)
    return bool(due)


def expire(tx: Transaction) -> Operation[bool]:
    transitions = Transitions(tx)
    ids = [each for (each,) in (yield _EXPIRED, {"now": tx.now, "limit": _BATCH})]
    transitions.expire(jobs := (yield from transitions.load(ids, wait=False)))
    yield from transitions.conclude()
    return bool(jobs)


def follow_up(tx: Transaction) -> Operation[bool]:
    notes = yield _FOLLOWUPS, {"limit": _BATCH}
    transitions, ids = Transitions(tx), {job_id for _, job_id, _ in notes}
    jobs = {job.id: job for job in (yield from transitions.load(sorted(ids), wait=False))}
    locked = yield from dependencies.states_of(ids - jobs.keys(), lock=False)
    for _, job_id, kind in notes:
        if job_id in jobs and kind == Followup.COMPLETED:
            transitions.announce_end(jobs[job_id])
        elif job_id in jobs and kind == Followup.TO_CANCEL:
            transitions.cancel_child(jobs[job_id])
        elif job_id in jobs and kind == Followup.TO_UNDO:
            yield from aborts.run_next(transitions, jobs[job_id])
    waits.tell_running(
        tx, [jobs[x] for _, x, kind in notes if x in jobs and kind == Followup.SIGNALLED]
    )
    if suspended := [job for job in jobs.values() if job.is_suspended]:
        awaited = yield from steps.read_awaited([job.id for job in suspended])
        yield from waits.resume_ready(transitions, suspended, awaited)
    yield from transitions.conclude()
    done = [note for note, job_id, _ in notes if job_id not in locked]
    tx.defer(_DELETE_FOLLOWUPS, {"ids": done})
    return bool(done)


def check_edges(tx: Transaction) -> Operation[bool]:
    """Edges from a caller's transaction took no locks, so their jobs may have ended unseen."""
    edges = yield _UNCHECKED, {"limit": _BATCH}
    needs = {need for _, need in edges}
    states = dict((yield _FREE_STATES, {"ids": needs}))
    busy = yield from dependencies.states_of(needs - states.keys(), lock=False)
    if checked := [(job, need) for job, need in edges if need not in busy]:
        yield _CHECK, {"rows": Rows.of("job_id needs", checked)}
    transitions = Transitions(tx)
    for need in needs - busy.keys():
        if states.get(need) in FINISHED or need not in states:
            transitions.resolve(need, states.get(need, "gone"))
    yield from transitions.conclude()
    return bool(checked)


# Each does a batch, and says whether it found any that others had not locked. They take a
# transaction each, since a caller's open one may hold some up for as long as it likes.
CHORES = promote, expire, waits.resume_due, follow_up, check_edges


def time_to_next(tx: Transaction) -> Operation[list[float]]:
    """Seconds until each of `CHORES` has something to do."""
    [times] = yield _NEXT, {}
    return [math.inf if each is None else each - tx.now for each in times]
