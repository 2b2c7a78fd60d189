"""Completing a job inside its handler's own transaction."""

from collections.abc import Collection
from typing import NamedTuple

from actors.model.errors import ConfigError, Contended, JobLost
from actors.model.steps import Changes
from actors.model.work import Origin, Report
from actors.store import followups
from actors.store.followups import Followup
from actors.store.jobs import reports
from actors.store.journal import changes
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

HAS_CHILDREN = "complete_on() is for a job with no children and no finalize function"

_ANY_CALL = "SELECT 1 FROM actors_steps WHERE job_id = :id AND last_child IS NOT NULL LIMIT 1"
_COMPLETE = """
    UPDATE actors_jobs SET state = 'completed', token = NULL, finished_at = :now, result = :result
    WHERE id = :id AND token = :token RETURNING queue, task"""
_EXISTING = "SELECT id FROM actors_jobs WHERE id IN :ids"


class Completion(NamedTuple):
    job_id: int
    origin: Origin
    result: str
    report: Report | None
    changes: Changes | None


def complete(tx: Transaction, completion: Completion) -> Operation[None]:
    """This locks the job's row alone. A worker tells its parent and dependents after the commit."""
    job_id, origin, result, report, unstored = completion
    if (yield _ANY_CALL, {"id": job_id}):
        raise ConfigError(HAS_CHILDREN)
    if report:  # It can be read as soon as the result can.
        yield from reports.store(tx, [report])
    row = {"id": job_id, "token": origin.token, "now": tx.now, "result": result}
    done = yield _COMPLETE, row
    if not done:
        raise JobLost(f"job {job_id} no longer belongs to this attempt; roll the transaction back")
    if unstored:
        changes.store(tx, [(job_id, unstored)])
    [(queue, task)] = done
    tx.move(origin._replace(queue=queue, task=task), "running", "completed")
    followups.add(tx, [job_id], Followup.COMPLETED)
    tx.wakeups |= {Topic.ENDED, Topic.READY} if origin.capped else {Topic.ENDED}


def refuse_to_wait_for(tx: Transaction, ids: Collection[int]) -> Operation[None]:
    """Fail at once if a handler's transaction is still open, so that no other job waits for it."""
    if tx.dialect.concurrent:
        existing, free = yield [(_EXISTING, {"ids": ids}), (_EXISTING + " {skip}", {"ids": ids})]
        if len(free) < len(existing):
            raise Contended("a transaction that was given to complete_on() is still open")
