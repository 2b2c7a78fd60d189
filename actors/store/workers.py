"""Leases. A worker has one, which covers all its jobs, and ends only when it is evicted.

A claim token is the worker's id and a serial number in one integer, so it never repeats and a
range of tokens is one worker's jobs.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from actors.model.limiter import Scope
from actors.model.policy import SharedPolicy
from actors.store.jobs.finish import put_back, record_crash
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.limits import store_policies
from actors.store.schema.migrate import STOPPING
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_SERIAL_BITS = 36

_REGISTER = """
    INSERT INTO actors_workers (started_at, heartbeat_at, lease, profile)
    VALUES (:now, :now, :lease, :profile) RETURNING id"""
_RENEW = """
    UPDATE actors_workers SET heartbeat_at = :now, report = :report
    WHERE id = :id AND lease > 0 RETURNING 1"""
_SILENT = "SELECT id, lease FROM actors_workers WHERE heartbeat_at + lease < :now"
_EVICT = """
    UPDATE actors_workers SET lease = 0 WHERE id IN (
        SELECT id FROM actors_workers
        WHERE id = :id AND heartbeat_at + lease < :now AND lease <= :healthy_for {skip}
    ) RETURNING profile"""
_LOCK = "SELECT 1 FROM actors_workers WHERE id = :id {lock}"
_RETIRE = "DELETE FROM actors_workers WHERE id = :id"
_HELD = "SELECT id FROM actors_jobs WHERE state = 'running' AND token BETWEEN :low AND :high"
# The abort step carries a verdict too, but it is the one thing that a cancel must not stop.
_TO_STOP = f"SELECT id, token FROM actors_jobs WHERE {STOPPING} AND phase < 2"


def first_token(worker_id: int) -> int:
    return worker_id << _SERIAL_BITS


def worker_of(token: int) -> int:
    return token >> _SERIAL_BITS


def register(
    tx: Transaction,
    lease: float,
    profile: Mapping[str, Any],
    policies: Mapping[Scope, SharedPolicy],
) -> Operation[int]:
    yield from store_policies(tx, policies)
    row = {"now": tx.now, "lease": lease, "profile": json.dumps(profile)}
    worker_id: int = (yield _REGISTER, row)[0][0]
    return worker_id


def renew(tx: Transaction, worker_id: int, report: Mapping[str, Any]) -> Operation[bool]:
    """False if the lease is gone, and its jobs with it."""
    return bool((yield _RENEW, {"id": worker_id, "now": tx.now, "report": json.dumps(report)}))


def find_silent(tx: Transaction) -> Operation[dict[int, float]]:
    """The lease of each worker that has been silent for all of it."""
    return dict((yield _SILENT, {"now": tx.now}))


def rescue(
    tx: Transaction, worker_id: int, healthy_for: float
) -> Operation[tuple[str, int] | None]:
    """Take back the jobs of a worker that was silent while the store was there to hear it.

    Returns its name and how many, unless all of them are locked.
    """
    evicted = yield _EVICT, {"id": worker_id, "now": tx.now, "healthy_for": healthy_for}
    if not evicted:
        return None
    transitions, (low, high) = Transitions(tx), _tokens(worker_id)
    job_rows = yield from _load_held(transitions, low, high, wait=False)
    for job_row in job_rows:
        record_crash(transitions, job_row)
    yield from transitions.conclude()
    # A caller's open transaction may have locked some. The row stays, so that we come back.
    if not (yield _HELD, {"low": low, "high": high}):
        yield _RETIRE, {"id": worker_id}
    elif not job_rows:
        return None
    return json.loads(evicted[0][0])["name"], len(job_rows)


def undo_claim(tx: Transaction, token: int) -> Operation[None]:
    """Hand back whatever a claim took, if it took anything, after its reply was lost."""
    # The lock waits for that transaction, which the server may not have ended yet.
    yield _LOCK, {"id": worker_of(token)}
    yield from _hand_back(tx, token, token, ())


def retire(tx: Transaction, worker_id: int, unfinished: Collection[int]) -> Operation[None]:
    """Hand back all but the `unfinished` jobs. If there are any, the lease is left to run out."""
    yield _LOCK if unfinished else _RETIRE, {"id": worker_id}
    yield from _hand_back(tx, *_tokens(worker_id), unfinished)
    tx.wakeups.add(Topic.READY)


def find_cancelled(tx: Transaction) -> Operation[set[tuple[int, int]]]:
    """The id and token of every attempt that is to stop."""
    return {(job, token) for job, token in (yield _TO_STOP, {})}


def _tokens(worker_id: int) -> tuple[int, int]:
    return first_token(worker_id), first_token(worker_id + 1) - 1


def _load_held(
    transitions: Transitions, low: int, high: int, *, wait: bool = True
) -> Operation[list[JobRow]]:
    ids = [each for (each,) in (yield _HELD, {"low": low, "high": high})]
    # One may have been settled between the two reads.
    job_rows = yield from transitions.load(ids, wait=wait)
    return [job_row for job_row in job_rows if low <= (job_row.token or 0) <= high]


def _hand_back(tx: Transaction, low: int, high: int, but: Collection[int]) -> Operation[None]:
    transitions = Transitions(tx)
    for job_row in (yield from _load_held(transitions, low, high)):
        if job_row.id not in but:
            put_back(transitions, job_row)
    yield from transitions.conclude()
