"""Cancelling jobs on request."""

from collections.abc import Sequence
from typing import NamedTuple

from actors.model.errors import ActorsError
from actors.model.history import Failure
from actors.model.states import State
from actors.store.jobs.transitions import Transitions
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_CANCELLED = "SELECT id, state FROM actors_jobs WHERE id IN :ids AND verdict = 'cancelled'"
_BY_REQUEST = Failure("Cancelled", "it was cancelled on request")

# For each job that exists: whether it was changed, or why it cannot be.
Changed = dict[int, bool | ActorsError]


def cancel(tx: Transaction, ids: Sequence[int], state: str | None = None) -> Operation[Changed]:
    """Cancel these jobs, or those of them that are still in `state`."""
    transitions = Transitions(tx)
    jobs = [job for job in (yield from transitions.load(ids)) if state in (None, job.state)]
    report: Changed = {
        job.id: transitions.request_end(job, State.CANCELLED, _BY_REQUEST) for job in jobs
    }
    yield from transitions.conclude()
    return report


class Reached(NamedTuple):
    jobs: int
    stopping: list[int]  # Those whose end could only be asked for so far.


def cancel_listed(tx: Transaction, ids: Sequence[int], state: str | None) -> Operation[Reached]:
    """`cancel`, counting too the jobs that an earlier batch's cancel has reached."""
    yield from cancel(tx, ids, state)
    rows = yield _CANCELLED, {"ids": ids}
    return Reached(len(rows), [job_id for job_id, now_in in rows if now_in != State.CANCELLED])
