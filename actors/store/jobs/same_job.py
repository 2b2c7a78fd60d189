"""Telling a job from a later one that has been given its id.

Ids are given again after a failover to a standby that was behind, after a restore, and on SQLite
after a caller's transaction has rolled back. A `JobRef` from an enqueue knows when that was.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from actors.model.work import JobRef
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

T = TypeVar("T")

_CREATED = "SELECT id, created_at FROM actors_jobs WHERE id IN :ids"


def find_lost(jobs: Collection[JobRef]) -> Operation[set[JobRef]]:
    """Those whose ids now stand for other jobs."""
    ids = {job.id for job in jobs if job.created_by < math.inf}
    created_at = dict((yield _CREATED, {"ids": ids})) if ids else {}
    return {job for job in jobs if created_at.get(job.id, 0.0) > job.created_by}


@reads_clock_itself
def unless_lost(
    tx: Transaction, job: JobRef, operation: Callable[..., Operation[T]], *args: Any
) -> Operation[T | None]:
    if (yield from find_lost([job])):
        return None
    if not hasattr(operation, "reads_clock_itself"):
        yield from tx.read_clock()
    return (yield from operation(tx, *args))


@reads_clock_itself
def each_unless_lost(
    tx: Transaction,
    items: Sequence[tuple[JobRef, Any]],
    operation: Callable[..., Operation[list[T]]],
) -> Operation[list[T | None]]:
    """For an operation that gives one result for each item."""
    lost = yield from find_lost([job for job, _ in items])
    kept = [item for job, item in items if job not in lost]
    results = iter((yield from operation(tx, kept)) if kept else ())
    return [None if job in lost else next(results) for job, _ in items]
