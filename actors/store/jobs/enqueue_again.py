"""Enqueueing a stored job's call once more, with other arguments."""

from actors.model.work import NewJob, Placement
from actors.store.jobs.enqueue import enqueue
from actors.store.jobs.insert import AS_GIVEN
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

# Its times, its dependencies and its place in a tree were for that job alone.
_KEPT = [column for column in AS_GIVEN if column not in ("unique_for", "optional")]
_PLACEMENT = f"SELECT {', '.join(_KEPT)} FROM actors_jobs WHERE id = :id"


def enqueue_again(tx: Transaction, job_id: int, arguments: str) -> Operation[list[int]]:
    """The new job's id, as `enqueue` gives it, or no id if there is no such job."""
    for row in (yield _PLACEMENT, {"id": job_id}):
        placement = Placement(**dict(zip(_KEPT, row, strict=True)))
        ids: list[int] = yield from enqueue(tx, [NewJob(placement, arguments)])
        # On PostgreSQL the list may be filled in only by the reply to the commit.
        return ids
    return []
