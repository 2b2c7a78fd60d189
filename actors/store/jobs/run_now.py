"""Ending a job's delay or backoff on request."""

from collections.abc import Sequence

from actors.model.states import State
from actors.store.jobs.cancel import Changed
from actors.store.jobs.transitions import Transitions
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction


def run_now(tx: Transaction, ids: Sequence[int]) -> Operation[Changed]:
    """A blocked job loses its delay, and goes on waiting for its dependencies."""
    transitions = Transitions(tx)
    report: Changed = {}
    for job in (yield from transitions.load(ids)):
        report[job.id] = True
        if job.state == State.SCHEDULED:
            transitions.requeue(job)
        elif job.state == State.BLOCKED and job.run_at > tx.now:
            job.run_at = tx.now
            transitions.touch(job)
        else:
            report[job.id] = False
    yield from transitions.conclude()
    return report
