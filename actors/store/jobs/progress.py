"""The progress that running jobs report."""

from collections.abc import Sequence

from actors.model.records import EventKind, Progress
from actors.model.work import Claim
from actors.store.schema.stored_json import write_progress
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_STORE = """
    UPDATE actors_jobs SET progress = r.progress
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end} AND actors_jobs.token = r.token
        AND coalesce(actors_jobs.progress <> r.progress, true)
    RETURNING actors_jobs.id"""
_UNLOCKED = "SELECT id FROM actors_jobs WHERE id IN :ids {skip}"


def store_unless_locked(
    tx: Transaction, reports: Sequence[tuple[Claim, Progress]]
) -> Operation[set[int]]:
    """Gives the jobs that it dealt with. Waiting for one would keep the others' rows locked."""
    free = {job for (job,) in (yield _UNLOCKED, {"ids": [claim.id for claim, _ in reports]})}
    if free:
        yield from store(tx, [(claim, each) for claim, each in reports if claim.id in free])
    return free


def store(tx: Transaction, reports: Sequence[tuple[Claim, Progress]]) -> Operation[None]:
    rows = [(claim.id, claim.origin.token, write_progress(each)) for claim, each in reports]
    stored = {job for (job,) in (yield _STORE, {"rows": Rows.of("id token progress", rows)})}
    for claim, each in reports:
        if claim.id in stored:
            tx.record(EventKind.PROGRESS, claim.id, claim.origin, progress=each)
