"""Taking running jobs from a worker that has died, is leaving, or does not know it has them.

Only the death of a worker that was not told to stop counts as a crash of its jobs.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from actors.model.history import Failure
from actors.model.states import State
from actors.model.work import TimedOutJob
from actors.store.finish import hand_back, put_back, record_crash, restore_expiries
from actors.store.jobs.crashes import put_on_trial
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic
from actors.store.workers import AttemptId, Identity, first_token, worker_of

_LONGEST_BEAT = 1.0

_SILENT = "SELECT id, lease, {heard_at}, {is_dead} FROM actors_workers WHERE NOT {is_alive}"
_INSTANCES = "SELECT instance FROM actors_workers"
_EVICT = """
    UPDATE actors_workers SET lease = 0 WHERE id IN (
        SELECT id FROM actors_workers
        WHERE id = :id AND ({is_dead} OR (NOT {has_lease} AND lease <= :healthy_for)) {skip}
    ) RETURNING {heard_at}, profile, report"""
_LOCK = "SELECT 1 FROM actors_workers WHERE id = :id {lock}"
_LAST_REPORT = """
    UPDATE actors_workers SET report = :report WHERE id = :id AND instance = :instance
    RETURNING 1"""
_DELETE = "DELETE FROM actors_workers WHERE id = :id"
_RUNNING = """
    SELECT id, token FROM actors_jobs WHERE state = 'running' AND token BETWEEN :low AND :high"""


class Silent(NamedTuple):
    id: int
    lease: float
    heard_at: float
    is_dead: bool  # For certain, though its lease may not have run out.


class Rescued(NamedTuple):
    worker_name: str
    jobs: int


def find_silent(tx: Transaction) -> Operation[list[Silent]]:
    return list(map(Silent._make, (yield _SILENT, {"now": tx.now})))


@reads_clock_itself
def find_instances(tx: Transaction) -> Operation[set[str]]:
    return {instance for (instance,) in (yield _INSTANCES, {})}


def rescue(tx: Transaction, worker_id: int, healthy_for: float) -> Operation[Rescued | None]:
    """Take back the jobs of a worker that is dead, or was silent while the store could hear it.

    None if it was not silent after all, or if all of its jobs are locked.
    """
    evicted = yield _EVICT, {"id": worker_id, "now": tx.now, "healthy_for": healthy_for}
    if not evicted:
        return None
    [(heard_at, *texts)] = evicted
    profile, report = (json.loads(text or "{}") for text in texts)
    was_stopping = profile.get("drain") or report.get("stopping")
    timed_out = {each[0]: TimedOutJob(*each) for each in report.get("timed_out", ())}
    transitions, tokens = Transitions(tx), _tokens(worker_id)
    attempts = yield from _attempts(tokens)
    jobs = yield from _load(transitions, attempts, wait=False)
    crashed = [] if was_stopping else [job for job in jobs if job.id not in timed_out]
    died_by = min(tx.now, heard_at + _LONGEST_BEAT)
    guilty = yield from put_on_trial(tx, crashed, len(attempts), died_by, _LONGEST_BEAT)
    for job in jobs:
        if job.id in timed_out:
            _record_timeout(transitions, job, timed_out[job.id])
        elif was_stopping:
            hand_back(transitions, job)
        else:
            record_crash(transitions, job, "its worker died or stalled", is_guilty=job.id in guilty)
    yield from transitions.conclude()
    # A caller's open transaction may have locked some. The row stays, so that we come back.
    if not (yield from _attempts(tokens)):
        tx.defer(_DELETE, {"id": worker_id})
    elif not jobs:
        return None
    return Rescued(profile["name"], len(jobs))


def _record_timeout(transitions: Transitions, job: JobRow, timed_out: TimedOutJob) -> None:
    job.failures += 1
    transitions.add_error(job, Failure("TimeoutError", timed_out.message))
    if timed_out.retry_in is None:
        transitions.fail(job, State.DEAD)
    else:
        put_back(transitions, job, timed_out.retry_in)


def undo_claim(tx: Transaction, token: int) -> Operation[None]:
    """Hand back whatever a claim took, if it took anything, after its reply was lost."""
    # The lock waits for that transaction, should the server not have ended it yet.
    tx.defer(_LOCK, {"id": worker_of(token)})
    jobs = yield from _hand_back(tx, (yield from _attempts(range(token, token + 1))))
    restore_expiries(tx, jobs)


def retire(
    tx: Transaction, worker: Identity, unfinished: Collection[int], report: Mapping[str, Any]
) -> Operation[None]:
    """Hand back all but the `unfinished` jobs. If there are any, others rescue them later."""
    last_words = json.dumps({**report, "draining": True, "stopping": True})
    if (yield _LAST_REPORT, worker._asdict() | {"report": last_words}):
        attempts = yield from _attempts(_tokens(worker.id))
        yield from _hand_back(tx, [each for each in attempts if each.job not in unfinished])
        if not unfinished:
            tx.defer(_DELETE, {"id": worker.id})
    tx.wakeups.add(Topic.READY)


@reads_clock_itself
def find_attempts(tx: Transaction, worker_id: int) -> Operation[set[AttemptId]]:
    return set((yield from _attempts(_tokens(worker_id))))


@repeatable
def hand_back_stranded(tx: Transaction, attempts: Collection[AttemptId]) -> Operation[int]:
    """For attempts that have ended, though their jobs are still `running`."""
    return len((yield from _hand_back(tx, attempts, wait=False)))


def _tokens(worker_id: int) -> range:
    return range(first_token(worker_id), first_token(worker_id + 1))


def _attempts(tokens: range) -> Operation[list[AttemptId]]:
    return list(map(AttemptId._make, (yield _RUNNING, {"low": tokens[0], "high": tokens[-1]})))


def _load(
    transitions: Transitions, attempts: Collection[AttemptId], *, wait: bool
) -> Operation[list[JobRow]]:
    token_of = dict(attempts)
    jobs = yield from transitions.load(token_of, wait=wait)
    # One may have been finished since it was found.
    return [job for job in jobs if job.token == token_of[job.id]]


def _hand_back(
    tx: Transaction, attempts: Collection[AttemptId], *, wait: bool = True
) -> Operation[list[JobRow]]:
    transitions = Transitions(tx)
    for job in (jobs := (yield from _load(transitions, attempts, wait=wait))):
        hand_back(transitions, job)
    yield from transitions.conclude()
    return jobs
