"""Storing what attempts report as they run: progress, true costs, log lines and stream items.

A report comes from its worker's loop, or with an outcome or a step's result. So any part of one may
come twice, and is then passed over.
"""

from collections.abc import Sequence
from typing import Any

from actors.model.records import EventKind, Progress
from actors.model.work import Claim, Report
from actors.store.jobs import logs
from actors.store.limits import corrections, reading
from actors.store.limits.limiters import Limiters
from actors.store.schema.stored_json import write_progress
from actors.store.sql.operation import (
    Operation,
    reads_clock_itself,
    repeatable,
    rows_of,
    together,
)
from actors.store.sql.rows import Rows
from actors.store.streams import write as streams
from actors.store.transaction import Transaction

_LOCK = "SELECT id, token, state FROM actors_jobs WHERE id IN :ids ORDER BY id "
_EXISTING = "SELECT id FROM actors_jobs WHERE id IN :ids"
_SET_PROGRESS = """
    UPDATE actors_jobs SET progress = r.progress
    FROM {rows} WHERE actors_jobs.id = {one}r.id{end}
        AND coalesce(actors_jobs.progress <> r.progress, true)
    RETURNING actors_jobs.id"""


@repeatable
@reads_clock_itself
def store_unless_locked(tx: Transaction, reports: Sequence[Report]) -> Operation[set[int]]:
    """Gives the jobs that it had to leave. Waiting for one would keep the others' rows locked."""
    limiters = Limiters()
    if costed := [each.claim for each in reports if each.costs]:
        limiters = yield from reading.lock_for_claims(tx, costed)
    ids = {each.claim.id for each in reports}
    locked = yield from _store(tx, reports, limiters, "{skip}")
    reading.save(tx, limiters)
    if ids <= locked:
        return set()
    return {job for (job,) in (yield _EXISTING, {"ids": ids - locked})}


def store(
    tx: Transaction, reports: Sequence[Report], limiters: Limiters | None = None
) -> Operation[None]:
    """Costs are corrected only with `limiters`, which the caller has locked and will save."""
    yield from _store(tx, reports, limiters, "{lock}")


def _store(
    tx: Transaction, reports: Sequence[Report], limiters: Limiters | None, lock: str
) -> Operation[set[int]]:
    """Takes the reports of attempts that still have their jobs. Gives the jobs that it locked."""
    ids = {job.id for each in reports for job in each.claim.jobs()}
    # Statements of their own, so that they see what was written by whoever the first waited for.
    locked, last_lines, heads = yield from together(
        rows_of((_LOCK + lock, {"ids": ids})),
        logs.read_last_rows([each.claim.id for each in reports if each.lines]),
        streams.read_heads([each.claim.id for each in reports if each.stream]),
    )
    held = {(job, token) for job, token, _ in locked}
    completed = {job for job, _, state in locked if state == "completed"}
    current = [each for each in reports if (each.claim.id, each.claim.origin.token) in held]
    late = [each for each in reports if each.may_have_completed and each.claim.id in completed]

    progress = [(job, x.progress) for x in current if x.progress for job in x.claim.jobs()]
    _set_progress(tx, [(job, each) for job, each in progress if (job.id, job.origin.token) in held])
    if limiters and (costs := [(each.claim, each.costs) for each in current if each.costs]):
        yield from corrections.correct(tx, limiters, costs)
    yield from together(
        logs.add(tx, [(x.claim, x.lines) for x in (*current, *late) if x.lines], last_lines),
        streams.add(tx, [(each.claim, each.stream) for each in current if each.stream], heads),
    )
    return {job for job, _, _ in locked}


def _set_progress(tx: Transaction, reports: Sequence[tuple[Claim, Progress]]) -> None:
    by_job = {claim.id: (claim, progress) for claim, progress in reports}

    def record(changed: Sequence[Any]) -> None:
        for (job,) in changed:
            claim, progress = by_job[job]
            tx.record(EventKind.PROGRESS, job, claim.origin, progress=progress)

    if rows := [(job, write_progress(progress)) for job, (_, progress) in by_job.items()]:
        tx.defer(_SET_PROGRESS, {"rows": Rows.of("id progress", rows)}, record)
